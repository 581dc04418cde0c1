//! NumPy's `.npy` files, as the bytes that a kernel sees.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use npyz::{DType, Endianness, NpyHeader, Order};

/// How the command line spells each type, and how NumPy does.
const TYPES: [(&str, &str); 12] = [
    ("f16", "<f2"),
    ("f32", "<f4"),
    ("f64", "<f8"),
    ("i8", "|i1"),
    ("i16", "<i2"),
    ("i32", "<i4"),
    ("i64", "<i8"),
    ("u8", "|u1"),
    ("u16", "<u2"),
    ("u32", "<u4"),
    ("u64", "<u8"),
    ("bool", "|b1"),
];

/// An array's type and shape.
#[derive(Clone)]
pub struct Layout {
    dtype: DType,
    shape: Vec<u64>,
}

impl Layout {
    /// As in `f32` and `32x64`.
    pub fn parse(dtype: &str, shape: &str) -> Result<Self> {
        let known = || TYPES.map(|(name, _)| name).join(", ");
        let (_, numpy) = TYPES
            .iter()
            .find(|(name, _)| *name == dtype)
            .with_context(|| format!("{dtype:?} is not one of {}", known()))?;
        let lengths =
            shape.split(['x', ',']).map(|length| length.trim().parse()).collect::<Result<_, _>>();
        Ok(Self {
            dtype: DType::Plain(numpy.parse()?),
            shape: lengths.with_context(|| format!("{shape:?} is not a shape like 32x64"))?,
        })
    }

    pub fn size_bytes(&self) -> Result<u64> {
        let element = self.dtype.num_bytes().context("its elements have no fixed size")? as u64;
        self.shape
            .iter()
            .try_fold(element, |size, &length| size.checked_mul(length))
            .context("its shape is too large")
    }

    /// Replaces `path` only once all of it is written.
    pub fn save(&self, path: &Path, data: &[u8]) -> Result<()> {
        let shape: String = self.shape.iter().map(|length| format!("{length}, ")).collect();
        let mut header = format!(
            "{{'descr': {}, 'fortran_order': False, 'shape': ({shape}), }}",
            self.dtype.descr()
        );
        // The data starts on a multiple of 64, after 12 bytes and the header's newline.
        header.extend(std::iter::repeat_n(
            ' ',
            (header.len() + 13).next_multiple_of(64) - header.len() - 13,
        ));
        header.push('\n');
        let mut file = scratch_beside(path)?;
        file.write_all(
            &[
                if header.is_ascii() { b"\x93NUMPY\x02\x00" } else { b"\x93NUMPY\x03\x00" },
                &u32::try_from(header.len())?.to_le_bytes()[..],
                header.as_bytes(),
            ]
            .concat(),
        )?;
        file.write_all(data)?;
        if let Ok(old) = path.metadata() {
            file.as_file().set_permissions(old.permissions())?;
        }
        file.persist(path)?;
        Ok(())
    }
}

/// The file that saving to `path` would replace or make, if that can be done.
pub fn destination(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let path = match (path.canonicalize(), path.parent().zip(path.file_name())) {
        (Err(_), Some((folder, name))) => folder.canonicalize().context("its folder")?.join(name),
        (existing, _) => existing?,
    };
    ensure!(!path.exists() || path.is_file(), "it is not a file");
    scratch_beside(&path).context("its folder cannot be written")?;
    Ok(path)
}

fn scratch_beside(path: &Path) -> std::io::Result<tempfile::NamedTempFile> {
    use std::os::unix::fs::PermissionsExt;
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    tempfile::Builder::new().permissions(std::fs::Permissions::from_mode(0o666)).tempfile_in(folder)
}

fn is_big_endian(dtype: &DType) -> bool {
    match dtype {
        DType::Plain(element) => element.endianness() == Endianness::Big,
        DType::Array(_, element) => is_big_endian(element),
        DType::Record(fields) => fields.iter().any(|field| is_big_endian(&field.dtype)),
    }
}

pub fn load(path: &Path) -> Result<(Layout, Vec<u8>)> {
    let mut file = BufReader::new(File::open(path)?);
    let header = NpyHeader::from_reader(&mut file).context("it is not a .npy file")?;
    let layout = Layout { dtype: header.dtype(), shape: header.shape().to_vec() };
    ensure!(
        !is_big_endian(&layout.dtype),
        "it is big-endian; save a.astype(a.dtype.newbyteorder('<'))"
    );
    if header.order() == Order::Fortran
        && layout.shape.iter().filter(|&&length| length > 1).count() > 1
    {
        bail!("it is in Fortran order, as a transposed array is; save numpy.ascontiguousarray(a)");
    }
    let mut data = Vec::new();
    file.read_to_end(&mut data)?;
    let expected = layout.size_bytes()?;
    ensure!(
        data.len() as u64 == expected,
        "its header describes {expected} bytes of data, but it has {}",
        data.len()
    );
    Ok((layout, data))
}
