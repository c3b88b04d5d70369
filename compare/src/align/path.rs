use std::borrow::Cow;

/// What DDP, `torch.compile`, FSDP and activation checkpointing put into paths.
const WRAPPERS: [&str; 4] = ["module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];

/// A module's or parameter's path without the parts that wrappers add.
pub fn unwrapped(path: &str) -> Cow<'_, str> {
    if !path.contains("mod") {
        return path.into();
    }
    path.split('.').filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".").into()
}
