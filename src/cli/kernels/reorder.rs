//! Turns an array's bytes into the order that a kernel expects: little-endian, and C order.

use anyhow::Result;
use npyz::{DType, Endianness, TypeChar};

/// Returns the little-endian form of `dtype`.
pub fn little_endian(dtype: &DType) -> Result<DType> {
    Ok(match dtype {
        DType::Plain(plain) => DType::Plain(plain.to_string().replacen('>', "<", 1).parse()?),
        DType::Array(length, element) => DType::Array(*length, little_endian(element)?.into()),
        DType::Record(fields) => {
            let mut fields = fields.clone();
            for field in &mut fields {
                field.dtype = little_endian(&field.dtype)?;
            }
            DType::Record(fields)
        }
    })
}

/// Reverses the bytes of each big-endian number in `data`, which holds whole elements.
pub fn swap_bytes(dtype: &DType, data: &mut [u8]) {
    let Some(size @ 1..) = dtype.num_bytes() else { return };
    match dtype {
        DType::Plain(plain) if plain.endianness() == Endianness::Big => {
            let number_bytes = match plain.type_char() {
                TypeChar::ByteStr | TypeChar::RawData => 1,
                TypeChar::Complex => size / 2,
                TypeChar::UnicodeStr => size_of::<char>(),
                _ => size,
            };
            data.chunks_exact_mut(number_bytes).for_each(<[u8]>::reverse);
        }
        DType::Plain(_) => {}
        DType::Array(_, element) => swap_bytes(element, data),
        DType::Record(fields) => {
            let mut start = 0;
            for field in fields {
                let place = start..start + field.dtype.num_bytes().unwrap_or(0);
                start = place.end;
                if !place.is_empty() {
                    let records = data.chunks_exact_mut(size);
                    records.for_each(|record| swap_bytes(&field.dtype, &mut record[place.clone()]));
                }
            }
        }
    }
}

/// `data` is a whole array in Fortran order, whose first index changes fastest.
pub fn in_c_order(data: Vec<u8>, shape: &[u64]) -> Result<Vec<u8>> {
    let lengths = shape.iter().filter(|&&length| length != 1).map(|&length| length.try_into());
    let lengths = lengths.collect::<Result<Vec<usize>, _>>()?;
    if data.is_empty() || lengths.len() < 2 {
        return Ok(data);
    }
    let element_bytes = data.len() / lengths.iter().product::<usize>();
    // For each axis: its length, its stride in `data`, and the current index.
    let stride =
        |next: &mut usize, &length| Some((length, std::mem::replace(next, *next * length), 0));
    let mut axes: Vec<_> = lengths.iter().scan(element_bytes, stride).collect();
    let (mut output, mut offset) = (Vec::with_capacity(data.len()), 0);
    while output.len() < data.len() {
        output.extend_from_slice(&data[offset..offset + element_bytes]);
        for (length, stride, index) in axes.iter_mut().rev() {
            (*index, offset) = (*index + 1, offset + *stride);
            if index < length {
                break;
            }
            (*index, offset) = (0, offset - *length * *stride);
        }
    }
    Ok(output)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fortran_array_of_any_rank_comes_out_in_c_order() {
        let pairs = |numbers: &[u8]| numbers.iter().flat_map(|&it| [it, 99]).collect::<Vec<_>>();
        let fortran = pairs(&[0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11]);
        assert_eq!(in_c_order(fortran, &[2, 1, 3, 2]).unwrap(), pairs(&Vec::from_iter(0..12)));
        assert_eq!(in_c_order(vec![], &[2, 0, 3]).unwrap(), [0; 0]);
    }

    #[test]
    fn only_the_big_endian_numbers_are_swapped() {
        let record = "[('a', '>u2', (2,)), ('b', '<u2'), ('c', '|S2'), ('d', '>c8')]";
        let (dtype, mut data) = (DType::parse(record).unwrap(), Vec::from_iter(0..16).repeat(2));
        swap_bytes(&dtype, &mut data);
        assert_eq!(data, [1, 0, 3, 2, 4, 5, 6, 7, 11, 10, 9, 8, 15, 14, 13, 12].repeat(2));
        assert_eq!(
            little_endian(&dtype).unwrap(),
            DType::parse(&record.replace('>', "<")).unwrap()
        );
    }
}
