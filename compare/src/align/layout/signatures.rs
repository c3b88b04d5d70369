//! Namesakes in two frameworks take and return different things. Only the hidden states are the same in both.

use foldhash::{HashMap, HashSet};
use tensortap_format::entry::Role;

use super::Said;
use super::names::{layer_number, leaf};
use super::table::{CallKey, Site, Table};
use crate::Result;
use crate::align::{GOLDEN, TARGET};
use crate::model::{Numbers, Text};

/// The slot under which hidden states pair.
const MAIN: &str = "hidden states";

/// The slots of each call's float inputs, and of its float outputs.
type Signatures = HashMap<(CallKey, Role), Vec<Text>>;

pub fn reconcile(tables: &mut [Table; 2], said: &mut Said) -> Result<()> {
    let signatures = tables.each_ref().map(signatures);
    let unlike = unlike_modules(tables, said);
    // Each pass of a module is treated alike, since the passes may be joined.
    let mut differing = HashSet::default();
    for side in [TARGET, GOLDEN] {
        for ((call, role), slots) in &signatures[side] {
            let other = signatures[1 - side].get(&(CallKey { pass: 0, ..call.clone() }, *role));
            if other.is_some_and(|other| other != slots) && tables[side].calls[call].parent.is_some() {
                differing.insert((call.path.clone(), *role));
            }
        }
    }
    for (table, signatures) in tables.iter_mut().zip(&signatures) {
        let recorded = std::mem::take(&mut table.entries);
        for (site, entry) in &recorded {
            let forward = if matches!(site.role, Role::Input | Role::GradInput) { Role::Input } else { Role::Output };
            let key = (site.call.path.clone(), forward);
            if site.is_activation() && unlike.contains(&key) {
                continue;
            }
            let slots = signatures
                .get(&(site.call.clone(), forward))
                .filter(|_| site.is_activation() && differing.contains(&key));
            let Some(slots) = slots else {
                table.entries.insert(site.clone(), entry.clone());
                continue;
            };
            if site.slot != slots[0] {
                continue;
            }
            // vLLM carries the residual beside the hidden states, and Megatron a bias. A norm returns them apart.
            let second =
                slots.get(1).and_then(|slot| recorded.get(&Site { slot: slot.clone(), role: forward, ..site.clone() }));
            let second = second
                .filter(|_| forward == Role::Input || !table.calls[&site.call].is_leaf)
                .and_then(|own| own.tensors());
            let shape = entry.first().map(|first| &first.content.shape);
            let mut main = entry.clone();
            let has_bias_apart = forward == Role::Output
                && slots
                    .get(1)
                    .and_then(|slot| recorded.get(&Site { slot: slot.clone(), role: forward, ..site.clone() })?.first())
                    .is_some_and(|bias| {
                        shape.is_some_and(|shape| shape.len() > 1 && shape[shape.len() - 1..] == bias.content.shape[..])
                    });
            if has_bias_apart && !site.is_backward() {
                continue;
            }
            if let Some(residuals) = second.filter(|own| !site.is_backward() && Some(&own[0].content.shape) == shape) {
                let terms = entry.tensors().unwrap_or_default().into_iter().zip(residuals);
                let sums = terms.map(|(hidden, residual)| Numbers::summed(vec![hidden, residual], 1.0));
                let Some(sums) = sums.collect::<Option<Result<Vec<_>>>>().transpose()? else { continue };
                main.pieces.iter_mut().zip(sums).for_each(|(piece, sum)| *piece = piece.with(sum));
                said.note("a residual that is passed apart was added to the hidden states", table.name(site));
            }
            table.entries.insert(Site { slot: MAIN.into(), ..site.clone() }, main);
        }
    }
    pair_results(tables);
    Ok(())
}

/// One model returns its logits bare, and another by name.
fn pair_results(tables: &mut [Table; 2]) {
    let is_result = |site: &Site| {
        site.call.path.is_empty() && site.is_activation() && matches!(site.role, Role::Output | Role::GradOutput)
    };
    let widest = tables.each_ref().map(|table| {
        let results = table.entries.iter().filter(|(site, entry)| is_result(site) && entry.is_float());
        results.filter_map(|(site, entry)| Some((entry.first()?.width(), site.slot.clone()))).max()
    });
    let [Some((ours, our_slot)), Some((theirs, their_slot))] = widest else { return };
    if ours == theirs && our_slot != their_slot {
        for (table, slot) in tables.iter_mut().zip([our_slot, their_slot]) {
            let renamed = |site: Site| {
                if is_result(&site) && site.slot == slot { Site { slot: MAIN.into(), ..site } } else { site }
            };
            table.entries =
                std::mem::take(&mut table.entries).into_iter().map(|(site, entry)| (renamed(site), entry)).collect();
        }
    }
}

fn signatures(table: &Table) -> Signatures {
    let mut signatures = Signatures::default();
    for (site, entry) in table.entries.iter().filter(|(site, _)| site.is_activation() && !site.is_backward()) {
        if entry.is_float() && !site.slot.contains("mask") && !site.slot.contains("pos") {
            signatures.entry((site.call.clone(), site.role)).or_default().push(site.slot.clone());
        }
    }
    signatures
}

/// The inputs and outputs of namesakes that do different work, as `SiluAndMul` and `SiLU` do.
fn unlike_modules(tables: &[Table; 2], said: &mut Said) -> HashSet<(Text, Role)> {
    let mut unlike = HashSet::default();
    for (key, node) in tables[TARGET].calls.iter().filter(|(key, _)| key.pass == 0 && layer_number(&key.path).is_some())
    {
        let Some(other) = tables[GOLDEN].calls.get(key) else { continue };
        let has = |name: &str, slot: &str| tables.each_ref().map(|table| table.parameter(name, slot).is_some());
        // Transformer Engine's layer has the norm inside it, and Megatron's router returns the chosen experts' weights.
        let normalises = [node, other].map(|node| node.class.contains("LayerNorm") && node.class.contains("Linear"));
        let roles: &[Role] = match () {
            () if node.class == other.class => &[],
            () if node.is_leaf && other.is_leaf && has(&key.path, "weight") == [false; 2] => {
                &[Role::Input, Role::Output]
            }
            () if leaf(&key.path) == "gate" => &[Role::Output],
            () if normalises[TARGET] != normalises[GOLDEN] => &[Role::Input],
            () => &[],
        };
        unlike.extend(roles.iter().map(|&role| (key.path.clone(), role)));
        if normalises[TARGET] != normalises[GOLDEN] {
            unlike.extend(node.parent.iter().map(|parent| (parent.path.clone(), Role::Input)));
        }
        if !roles.is_empty() {
            said.note("namesakes that do different work are covered by the modules around them", &node.name);
        }
    }
    unlike
}

/// One model returns hidden states, another logits, a third the loss. vLLM makes its logits in a call of their own.
pub fn drop_other_results(tables: &mut [Table; 2], said: &mut Said) {
    let is_result = |table: &Table, site: &Site| {
        matches!(site.role, Role::Output | Role::GradOutput)
            && site.call.path.is_empty()
            && !site.is_update()
            && !table.calls[&site.call].is_leaf
    };
    let width = |side: usize, site: &Site| Some(tables[side].entries.get(site)?.first()?.width());
    let is_alike = |site: &Site| width(TARGET, site).is_some() && width(TARGET, site) == width(GOLDEN, site);
    if tables[TARGET].entries.keys().any(|site| is_result(&tables[TARGET], site) && is_alike(site)) {
        return;
    }
    said.note("the models return different things, so their last common modules end the comparison", "");
    for table in tables {
        let dropped = |site: &&Site| is_result(table, site) || &*site.call.path == "logits_processor";
        let dropped: HashSet<_> = table.entries.keys().filter(dropped).cloned().collect();
        table.entries.retain(|site, _| !dropped.contains(site));
    }
}
