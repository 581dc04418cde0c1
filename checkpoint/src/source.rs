//! What the user says about a checkpoint.

use std::path::PathBuf;

#[derive(Clone, Debug, Default)]
pub struct Source {
    /// A safetensors file, an index or a folder. If there is no such path, this is the id of a
    /// model in the local Hugging Face cache.
    pub path: PathBuf,
    /// The folder that a relative `path` starts from. Empty: the working folder.
    pub base: PathBuf,
    /// The branch, tag or commit of a cached model. The default is `main`.
    pub revision: Option<String>,
    /// The folder of the weights, below the model's folder.
    pub subfolder: Option<PathBuf>,
    /// For example, `fp16` chooses `model.fp16.safetensors`.
    pub variant: Option<String>,
    /// A tensor that the index names, but no shard holds, gives a warning and not an error.
    pub allow_missing: bool,
    /// The metadata keys to leave out. `*` leaves out all of them.
    pub skip_metadata: Vec<String>,
}

impl Source {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), ..Self::default() }
    }
}
