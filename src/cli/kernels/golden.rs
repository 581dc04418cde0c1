//! Compares an output with its golden file, which holds the expected values.

use std::fmt;

use anyhow::{Result, ensure};
use npud_text::table;
use serde::Serialize;

use super::array_file::Array;
use super::element::{ElementType, Number};
use super::npy::Layout;

#[derive(clap::Args)]
pub struct Tolerance {
    /// An element may differ by --atol plus this much of its expected value [default: by its type]
    #[arg(long, value_name = "NUMBER", value_parser = not_negative, requires = "expect")]
    rtol: Option<f64>,
    /// The absolute part of the tolerance [default: by the element's type]
    #[arg(long, value_name = "NUMBER", value_parser = not_negative, requires = "expect")]
    atol: Option<f64>,
}

fn not_negative(text: &str) -> Result<f64> {
    let number: f64 = text.parse()?;
    ensure!(number >= 0.0 && number.is_finite(), "a tolerance is a finite number of at least 0");
    Ok(number)
}

pub struct Golden {
    file: String,
    data: Vec<u8>,
    element: ElementType,
    output_element: ElementType,
    shape: Vec<u64>,
    has_type: bool,
}

#[derive(Serialize)]
pub struct Comparison {
    golden: String,
    rtol: f64,
    atol: f64,
    elements: u64,
    pub mismatches: u64,
    /// This is `None` if all elements are equal.
    worst: Option<Element>,
}

#[derive(Serialize)]
struct Element {
    index: Vec<u64>,
    value: Number,
    expected: Number,
    difference: Number,
}

impl Golden {
    /// A raw file takes its type from the other side. Two raw files are compared as bytes.
    pub fn new(file: &str, golden: Array, output: Option<&Layout>, size: u64) -> Result<Self> {
        let has_type = output.is_some() || golden.layout.is_some();
        let bytes = Layout::parse("u8", &size.to_string())?;
        let output = output.or(golden.layout.as_ref()).unwrap_or(&bytes);
        let own = golden.layout.as_ref().unwrap_or(output);
        let (element, output_element) =
            (ElementType::of(&own.dtype)?, ElementType::of(&output.dtype)?);
        let (found, name) = (golden.data.len() as u64, element.name);
        let needed = size.div_ceil(output_element.bytes as u64) * element.bytes as u64;
        ensure!(
            found == needed && size == output.size_bytes()?,
            "it has {found} bytes of {name}, but the output has {size} bytes of {}",
            output_element.name
        );
        let [axes, output_axes] =
            [own, output].map(|it| Vec::from_iter(it.shape.iter().filter(|&&length| length != 1)));
        ensure!(
            axes == output_axes || axes.len() < 2 || output_axes.len() < 2,
            "its shape is {:?}, but the output's is {:?}",
            own.shape,
            output.shape
        );
        let shape = output.shape.clone();
        Ok(Self {
            file: file.to_owned(),
            data: golden.data,
            element,
            output_element,
            shape,
            has_type,
        })
    }

    /// A tolerance on single bytes would let a wrong float pass.
    pub fn check_takes(&self, tolerance: &Tolerance) -> Result<()> {
        ensure!(
            self.has_type || tolerance.rtol.or(tolerance.atol).is_none(),
            "--rtol and --atol need a type, but {} and its output are both raw; save one of them as .npy",
            self.file
        );
        Ok(())
    }

    pub fn compare(&self, output: &[u8], tolerance: &Tolerance) -> Comparison {
        let (rtol, atol) = self.output_element.tolerance;
        let (rtol, atol) = (tolerance.rtol.unwrap_or(rtol), tolerance.atol.unwrap_or(atol));
        let (mut elements, mut mismatches, mut worst, mut worst_rank) = (0, 0, None, (false, 0.0));
        for (value, expected) in
            self.output_element.values(output).zip(self.element.values(&self.data))
        {
            let difference = value.distance(expected);
            if difference > 0.0 {
                let is_wrong =
                    difference.is_infinite() || difference > atol + rtol * expected.rounded().abs();
                mismatches += u64::from(is_wrong);
                if (is_wrong, difference) > worst_rank {
                    worst_rank = (is_wrong, difference);
                    worst = Some((difference, elements, value, expected));
                }
            }
            elements += 1;
        }
        let worst = worst.map(|(difference, position, value, expected)| Element {
            index: index_of(position, &self.shape),
            value,
            expected,
            difference: Number::Float(difference),
        });
        Comparison { golden: self.file.clone(), rtol, atol, elements, mismatches, worst }
    }
}

fn index_of(mut position: u64, shape: &[u64]) -> Vec<u64> {
    let mut index = shape.to_vec();
    for place in index.iter_mut().rev() {
        (position, *place) = (position / *place, position % *place);
    }
    index
}

impl fmt::Display for Comparison {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { golden, rtol, atol, elements, mismatches, worst } = self;
        let golden = table::printable(golden);
        match mismatches {
            0 => write!(formatter, "all {elements} elements match {golden}"),
            _ => write!(formatter, "{mismatches} of {elements} elements differ from {golden}"),
        }?;
        write!(formatter, " (rtol {rtol:?}, atol {atol:?})")?;
        let Some(Element { index, value, expected, difference }) = worst else { return Ok(()) };
        write!(formatter, "; the worst is {index:?}: {value}, not {expected}, off by {difference}")
    }
}
