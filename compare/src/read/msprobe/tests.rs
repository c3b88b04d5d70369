use std::fs;

use tensortap_format::Section;
use tensortap_format::entry::{Checksum, Kind, Phase};

use crate::model::{CallIx, Datum, Trace, plain_statistics};

const TENSOR: &str = r#"{"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2], "Max": 4.0, "Min": 3.0}"#;

/// In the files' text, `@` stands for a tensor.
fn try_read(dump: &str, others: &[(&str, &str)]) -> crate::Result<Trace> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in others.iter().chain([&("dump.json", dump)]) {
        fs::write(folder.path().join(name), text.replace('@', TENSOR)).unwrap();
    }
    super::read(&folder.path().join("dump.json"))
}

fn read(entries: &str, others: &[(&str, &str)]) -> Trace {
    try_read(&format!(r#"{{"task": "statistics", "level": "mix", "data": {{{entries}}}}}"#), others).unwrap()
}

fn value_names(trace: &Trace) -> Vec<String> {
    trace.value_indices().map(|value| trace.value_name(value)).collect()
}

fn one_tensor(fields: &str) -> Trace {
    read(&format!(r#""Torch.f.0.forward": {{"output": [{{"type": "torch.Tensor", {fields}}}]}}"#), &[])
}

fn assert_damaged(trace: &Trace, why: &str) {
    assert!(trace.damaged && trace.gaps.iter().any(|gap| gap.contains(why)), "{:?}", trace.gaps);
}

const NESTED: &str = r#"
    "Module.a.b.Linear.forward.0": {"input_args": [@], "output": [@], "parameters": {"weight": @}},
    "Module.a.Block.forward.0": {"input_args": [], "input_kwargs": {"x": [null, @]}, "output": [{"y": @}]},
    "Module.a.b.Linear.parameters_grad": {"weight": [@]},
    "Module.a.b.Linear.backward.0": {"input": [@], "output": [@]},
    "Module.a.Block.backward.0": {"input": [@], "output": [@]}"#;

#[test]
fn values_are_in_the_order_of_time_with_any_form_of_construct() {
    let plain = r#"{"Module.a.b.Linear.forward.0": "Module.a.Block.forward.0"}"#;
    let megatron =
        r#"{"Module.a.b.Linear.forward.0": ["Module.a.Block.forward.0", 0], "megatron_micro_step_number": 1}"#;
    for others in [&[("construct.json", plain)][..], &[("construct.json", megatron)], &[]] {
        let trace = read(NESTED, others);
        let expected = [
            "Module.a.Block.forward.0.input.x.1",
            "Module.a.b.Linear.forward.0.input.0",
            "Module.a.b.Linear.forward.0.parameters.weight",
            "Module.a.b.Linear.forward.0.output.0",
            "Module.a.Block.forward.0.output.0.y",
            "Module.a.Block.backward.0.input.0",
            "Module.a.b.Linear.backward.0.input.0",
            "Module.a.b.Linear.parameters_grad.weight",
            "Module.a.b.Linear.backward.0.output.0",
            "Module.a.Block.backward.0.output.0",
        ];
        assert_eq!(value_names(&trace), expected);
        assert_eq!((trace.calls.len(), trace[CallIx(1)].parent, &trace.gaps[..]), (2, Some(CallIx(0)), &[][..]));
    }
}

#[test]
fn operators_keep_their_names_and_know_their_forward() {
    let names =
        ["Torch.mm.3.forward", "Torch.mm.3.backward", "Distributed.send.0.forward", "Tensor.add_.0.forward", "odd"];
    let entries = names.map(|name| format!(r#""{name}": {{}}"#)).join(",");
    let trace = read(&entries, &[("construct.json", r#"{"Tensor.add_.0.forward": "optimizer"}"#)]);
    assert_eq!(trace.call_indices().map(|call| trace.record_name(call, Section::Call)).collect::<Vec<_>>(), names);
    assert_eq!((trace[CallIx(1)].phase, trace[CallIx(1)].origin), (Phase::Backward, Some(CallIx(0))));
    assert_eq!((trace[CallIx(2)].kind, trace[CallIx(3)].phase), (Kind::Collective, Phase::Optimizer));
}

#[test]
fn both_forms_of_stack() {
    let frames = r#"["File /v/torch/nn/m.py, line 9, in call, \n f()", "File /m.py, line 7, in run, \n g(a, b)"]"#;
    for stacks in
        [format!(r#"{{"0": [["Torch.f.0.forward"], {frames}]}}"#), format!(r#"{{"Torch.f.0.forward": {frames}}}"#)]
    {
        let trace = read(r#""Torch.f.0.forward": {}"#, &[("stack.json", &stacks)]);
        assert_eq!(trace[CallIx(0)].stack.source().unwrap().to_string(), "File /m.py, line 7, in run, g(a, b)");
    }
}

#[test]
fn forward_that_checkpointing_ran_again() {
    let stacks = r#"{"Module.a.A.forward.1": ["File /v/torch/utils/checkpoint.py, line 1, in recompute_fn, \n f()"]}"#;
    let trace = read(r#""Module.a.A.forward.0": {}, "Module.a.A.forward.1": {}"#, &[("stack.json", stacks)]);
    assert_eq!([0, 1].map(|call| trace.calls[call].recomputed), [false, true]);
}

#[test]
fn bare_infinity_and_nan() {
    let mask = one_tensor(r#""dtype": "torch.float16", "shape": [2], "Max": 0.0, "Min": -Infinity, "Norm": Infinity"#);
    let statistics = plain_statistics(&mask.values[0].content().unwrap().summary);
    assert_eq!(statistics, [0.0, f64::NEG_INFINITY, f64::NEG_INFINITY, f64::INFINITY].map(Some));
    let spoiled = one_tensor(r#""dtype": "torch.float16", "shape": [2], "Max": NaN, "Min": NaN, "md5": "0000002a""#);
    let content = spoiled.values[0].content().unwrap();
    assert_eq!((content.summary.nan, content.checksum), (1, Some(Checksum::Crc32(42))));
}

#[test]
fn integers_at_and_beyond_the_end_of_i64() {
    let scalars = r#"{"type": "int", "value": 9223372036854775807}, {"type": "int", "value": 18446744073709551615}"#;
    let trace = read(&format!(r#""Torch.f.0.forward": {{"output": [{scalars}]}}"#), &[]);
    assert!(matches!(trace.values[0].datum, Datum::Int(i64::MAX)));
    assert_eq!(trace.values[1].datum.to_string(), u64::MAX.to_string());
}

#[test]
fn tensor_without_any_statistic_is_not_taken_as_read() {
    let trace = one_tensor(r#""dtype": "torch.float8_e5m2", "shape": [2], "Max": null"#);
    assert!(matches!(trace.values[0].datum, Datum::Unreadable(_)));
}

#[test]
fn dump_cut_at_any_byte() {
    let whole = format!(r#"{{"data": {{{NESTED}}}}}"#).replace('@', TENSOR);
    for length in 0..whole.len() {
        assert_damaged(&try_read(&whole[..length], &[]).unwrap(), "cut short or corrupt");
    }
    assert_eq!(try_read(&whole[..whole.len() - 1], &[]).unwrap().values.len(), 10);
}

#[test]
fn json_of_another_kind() {
    assert!(try_read(r#"{"hidden_size": 8}"#, &[]).err().unwrap().to_string().contains("not msprobe's dump.json"));
}

#[test]
fn entry_that_is_no_object() {
    assert_damaged(&read(r#""Torch.f.0.forward": 7"#, &[]), "entry Torch.f.0.forward is corrupt");
}

#[test]
fn negative_length_in_a_shape() {
    assert_damaged(&one_tensor(r#""dtype": "torch.float32", "shape": [-1]"#), "is corrupt");
}

#[test]
fn nesting_without_end() {
    assert_damaged(&read(&format!(r#""x": {}"#, "[".repeat(100_000)), &[]), "recursion limit");
}

#[test]
fn modules_that_hold_each_other() {
    let cycle = r#"{"Module.a.A.forward.0": "Module.b.B.forward.0", "Module.b.B.forward.0": "Module.a.A.forward.0"}"#;
    assert_damaged(&read(r#""Module.a.A.forward.0": {}"#, &[("construct.json", cycle)]), "hold each other");
}

#[test]
fn stack_file_cut_short() {
    assert_damaged(&read(NESTED, &[("stack.json", r#"{"0": [["#)]), "stack.json: it is cut short");
}

#[test]
fn tensor_file_outside_the_folder() {
    let trace = one_tensor(r#""dtype": "torch.float32", "shape": [2], "data_name": "../dump.json""#);
    assert_damaged(&trace, "not a plain file name");
}

#[test]
fn call_that_never_returned() {
    let trace = read(&format!(r#"{NESTED}, "Torch.f.0.forward": {{"input_args": [@]}}"#), &[]);
    assert_eq!(trace.gaps, ["the step ended while Torch.f.0.forward was running"]);
}
