//! Recording the values of a call whose tensors a framework sends from its device.

use std::sync::Arc;

use tensortap_format::TensorView;
use tensortap_format::entry::{Content, Data, Role, Value};

use super::Session;
use crate::CallHandle;
use crate::device::parcel::{DeviceTensor, Launched, Order, Policy};
use crate::device::{DeviceError, Pool, backlog};
use crate::step::OpenStep;

impl Session {
    pub fn device_policy(&self, call: CallHandle, role: Role) -> Policy {
        self.in_step(|step| Policy::new(&step.config, call, role))
    }

    /// The values have one role. `launch` is called for each piece of their parcel, once the pool has room for it.
    pub fn record_from_device(
        self: &Arc<Self>,
        call: CallHandle,
        values: Vec<Value<DeviceTensor>>,
        pool: &'static Pool,
        launch: impl FnMut(Order) -> Launched,
    ) {
        if !values.first().is_some_and(|first| self.in_step(|step| step.is_open(call) && step.admits(call, first.role)))
        {
            return;
        }
        let room =
            |value: &Value<DeviceTensor>| if let Data::Tensor(tensor, _) = &value.data { tensor.room() } else { 0 };
        let length = values.iter().map(room).sum();
        let (session, sent) = (self.clone(), values.clone());
        let read = move |parcel: Result<&[u8], _>| match parcel {
            Ok(parcel) => session.in_step(|step| unpack(step, call, sent, parcel)),
            Err(why) => session.record_lost(call, sent, &why),
        };
        let started = backlog::start(&self.config());
        if let Err(why) = started.and_then(|backlog| backlog.receive(pool, length, launch, Box::new(read))) {
            // At once, as the backlog may never move again.
            self.tell_of_loss(&why);
            self.in_order(move |session| session.record_lost(call, values, &why));
        }
    }

    fn record_lost(&self, call: CallHandle, values: Vec<Value<DeviceTensor>>, why: &DeviceError) {
        let lost = |Value { role, slot, data }: Value<DeviceTensor>| {
            let data = if let Data::Tensor(..) = data { self.lost(why) } else { data };
            Value { role, slot, data: data.map_content(|_| unreachable!("no tensor is left")) }
        };
        let values = values.into_iter().map(lost).collect();
        self.in_step(|step| step.deliver(call, values, None));
    }
}

fn unpack(step: &OpenStep, call: CallHandle, values: Vec<Value<DeviceTensor>>, mut parcel: &[u8]) {
    let read = |Value { role, slot, data }: Value<DeviceTensor>| {
        let storage = data.storage();
        let data = data.map_content(|tensor| {
            let sent = &parcel[..tensor.byte_len()];
            parcel = &parcel[tensor.room()..];
            let DeviceTensor { dtype, shape, reduction } = tensor;
            if let Some(reduction) = reduction {
                return Arc::new(Content {
                    dtype,
                    shape,
                    summary: reduction.finish(sent),
                    checksum: None,
                    payload: None,
                });
            }
            let view = TensorView::row_major(sent, dtype, &shape).expect("the length came from the shape");
            step.describe(call, role, view, storage, true)
        });
        Value { role, slot, data }
    };
    step.deliver(call, values.into_iter().map(read).collect(), None);
}
