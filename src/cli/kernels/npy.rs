//! NumPy's `.npy` files, as the bytes that a kernel sees.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, ensure};
use npyz::{DType, NpyHeader, Order, WriteOptions, WriterBuilder};
use py_literal::Value;

use super::element::{ElementType, TYPES};
use super::reorder;

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const HEADER_BYTES: usize = 10_000;
/// Enough for nested records that hold arrays. Each level doubles the parsing time.
const NESTING: usize = 6;

/// An array's type and shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub dtype: DType,
    pub shape: Vec<u64>,
}

impl Layout {
    /// Parses a type such as `f32`, and a shape such as `32x64`.
    pub fn parse(dtype: &str, shape: &str) -> Result<Self> {
        let numpy = ElementType::named(dtype)?.code;
        // npyz panics when it writes a header of 64 KiB.
        ensure!(shape.len() <= HEADER_BYTES, "its shape is too large");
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

    pub fn write_header(&self, output: impl Write) -> io::Result<()> {
        let header = WriteOptions::new_header_only().dtype(self.dtype.clone()).shape(&self.shape);
        header.writer(output).write_header_only().map(drop)
    }
}

/// NumPy also reads a type's name, and a code with no byte order. npyz reads neither.
fn full_code(dtype: &str) -> Option<String> {
    let is_bare = |it: &&str| it.len() < 4 && it.ends_with(|last: char| last.is_ascii_digit());
    match TYPES.iter().find(|it| it.numpy_name == dtype) {
        Some(known) => Some(known.code.to_owned()),
        // Only `ml_dtypes` writes `<f1`.
        None if dtype.starts_with("float8_") || dtype == "<f1" => Some("|V1".to_owned()),
        None if dtype.starts_with(['<', '>', '|']) => None,
        None => Some(dtype.trim_start_matches('=')).filter(is_bare).map(|code| format!("<{code}")),
    }
}

/// npyz trusts the header's length, nesting and shape, so this checks them first.
fn read_header(file: &mut impl Read) -> Result<NpyHeader> {
    let (mut start, mut length) = ([0; 8], [0; 4]);
    file.read_exact(&mut start).context("it is too short")?;
    ensure!(start.starts_with(MAGIC), "it does not begin as one");
    let mut length_bytes = if start[6] == 1 { 2 } else { 4 };
    file.read_exact(&mut length[..length_bytes]).context("it is too short")?;
    let size = u32::from_le_bytes(length) as usize;
    ensure!(size <= HEADER_BYTES, "its header's {size} bytes are over the limit of {HEADER_BYTES}");
    let mut text = vec![0; size];
    file.read_exact(&mut text).context("its header is cut short")?;
    // Only this escape can contain a quote, and so hide brackets. NumPy never writes it.
    ensure!(!text.windows(3).any(|it| it == br"\N{"), "its header has a named Unicode escape");
    let depth = nesting(&text);
    ensure!(depth <= NESTING, "its header nests {depth} deep, over the limit of {NESTING}");
    if let Ok(Value::Dict(mut entries)) = String::from_utf8_lossy(&text).trim_end().parse() {
        ensure!(
            entries.iter().all(|(_, value)| element_count_fits(value)),
            "its shape is too large"
        );
        let descr =
            entries.iter_mut().find(|(key, _)| key.as_string().is_some_and(|it| it == "descr"));
        if let Some((_, Value::String(dtype))) = descr
            && let Some(code) = full_code(dtype)
        {
            *dtype = code;
            text = Value::Dict(entries).format_ascii()?.into_bytes();
            // Version 2 has room for any length.
            (start[6], length_bytes, length) = (2, 4, u32::try_from(text.len())?.to_le_bytes());
        }
    }
    let header = NpyHeader::from_reader(&*[&start, &length[..length_bytes], &text].concat())?;
    ensure!(!header.dtype().uses_pickled_array(), "invalid type string: it holds Python objects");
    Ok(header)
}

/// The greatest depth of the brackets in a Python literal.
fn nesting(text: &[u8]) -> usize {
    let (mut bytes, mut quote, mut depth, mut deepest) = (text.iter(), None, 0_usize, 0);
    while let Some(byte) = bytes.next() {
        match (quote, byte) {
            (Some(_), b'\\') => _ = bytes.next(),
            (Some(open), _) if open == byte => quote = None,
            (None, b'\'' | b'"') => quote = Some(byte),
            (None, b'(' | b'[' | b'{') => depth += 1,
            (None, b')' | b']' | b'}') => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

/// Whether the product of a shape's nonzero lengths fits in 64 bits.
fn element_count_fits(shape: &Value) -> bool {
    let (Value::Tuple(lengths) | Value::List(lengths)) = shape else { return true };
    let mut lengths = lengths.iter().filter_map(|length| u64::try_from(length.as_integer()?).ok());
    lengths.try_fold(1_u64, |count, length| count.checked_mul(length.max(1))).is_some()
}

/// Returns the array as little-endian and in C order, whatever the file's orders are.
pub fn read(mut file: impl Read) -> Result<(Layout, Vec<u8>)> {
    let header = read_header(&mut file).context("it is not a .npy file")?;
    let stored = header.dtype();
    let layout = Layout { dtype: reorder::little_endian(&stored)?, shape: header.shape().to_vec() };
    let mut data = Vec::new();
    file.read_to_end(&mut data)?;
    let expected = layout.size_bytes()?;
    ensure!(
        data.len() as u64 == expected,
        "its header describes {expected} bytes of data, but it has {}",
        data.len()
    );
    if stored != layout.dtype {
        reorder::swap_bytes(&stored, &mut data);
    }
    if header.order() == Order::Fortran {
        data = reorder::in_c_order(data, &layout.shape)?;
    }
    Ok((layout, data))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(dtype: &str, shape: &str, size: usize) -> Result<NpyHeader, String> {
        let text = format!("{{'descr': {dtype}, 'fortran_order': False, 'shape': {shape}}}");
        let text = format!("{text:size$}");
        let file = [b"\x93NUMPY\x02\x00", &size.to_le_bytes()[..4], text.as_bytes()].concat();
        read_header(&mut &*file).map_err(|error| error.to_string())
    }

    #[test]
    fn a_header_is_as_long_as_numpy_allows() {
        assert_eq!(read("'<f4'", "(2,)", 10_000).unwrap().shape(), [2]);
        assert!(read("'<f4'", "(2,)", 10_001).err().unwrap().contains("10001 bytes are over"));
    }

    #[test]
    fn deep_nesting_is_refused_before_it_is_parsed() {
        let record = r"[('[(\'[', [('b', '<f4', (2, 3))])]";
        assert_eq!(read(record, "()", 200).unwrap().dtype().num_bytes(), Some(24));
        let hidden = "[']',".repeat(60) + &"]".repeat(60);
        assert!(read(&hidden, "()", 500).err().unwrap().contains("nests 61 deep"));
        let escaped = format!(r"'\N{{'}}', 'x': {}{}", "[".repeat(60), "]".repeat(60));
        assert!(read(&escaped, "()", 500).err().unwrap().contains("named Unicode escape"));
        let at_the_limit = "[('a', [('b', '<f4', (2,))])]";
        assert!(read(at_the_limit, "()", 200).is_ok());
        let over = read(&format!("[{at_the_limit}]"), "()", 200);
        assert!(over.err().unwrap().contains("nests 7 deep"));
    }

    #[test]
    fn what_npyz_cannot_copy_or_write_is_refused() {
        for dtype in ["'|O'", "[('a', '|O')]"] {
            assert!(read(dtype, "(1,)", 200).err().unwrap().starts_with("invalid type string"));
        }
        assert!(Layout::parse("f32", &["1"; 30_000].join("x")).is_err());
    }

    #[test]
    fn a_type_may_be_a_name_or_have_no_byte_order() {
        for (dtype, code) in [
            ("'bfloat16'", "'<V2'"),
            ("'float32'", "'<f4'"),
            ("'=i8'", "'<i8'"),
            ("'f2'", "'<f2'"),
            ("'float8_e5m2'", "'|V1'"),
        ] {
            assert_eq!(read(dtype, "(2,)", 200).unwrap().dtype().descr(), code);
        }
    }

    #[test]
    fn a_shape_whose_product_overflows_is_refused() {
        for shape in ["(4294967296, 4294967296)", "[0, 0x100000000, 4294967296, 2]"] {
            assert_eq!(read("'<f4'", shape, 200).err().unwrap(), "its shape is too large");
        }
    }
}
