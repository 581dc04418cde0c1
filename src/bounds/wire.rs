//! Counts the entries of a request before it is decoded. An empty entry takes two bytes on the wire,
//! and about a hundred after decoding.

use bytes::Bytes;
use npud_proto::v1 as pb;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::error::{Because, Error, Reason, Result};
use crate::limits::{self, Limit};

/// Decoding and checking more fields than this is long work. A full batch has fewer.
const QUICK_FIELDS: usize = limits::BATCH_COMMANDS.most + 64;
/// An entry or a command of up to this size is decoded without a count.
pub const UNCOUNTED_BYTES: usize = 16 << 10;
/// A request that decodes to no more than this is left to the broker, whose errors say more.
const HARMLESS_BYTES: usize = 256 << 10;
/// The memory of a map's entry, without its text.
pub const MAP_ENTRY_BYTES: usize = 128;

/// The fields of a message that can expand, by their numbers.
pub type Shape = &'static [(u32, Field)];

#[derive(Clone, Copy)]
pub enum Field {
    Nested(Shape),
    /// Repeated messages, with the decoded size of one.
    List(usize, Limit),
    /// Repeated integers, packed or not, with the decoded size of one.
    Numbers(usize, Limit),
    /// A map of strings. Its limit is on `npud_proto::metadata_bytes`.
    Map(Limit),
}

use Field::{List, Map, Nested, Numbers};

const TRANSFERS: Shape = &[(1, List(size_of::<pb::Transfer>(), limits::TRANSFERS))];
const BLOCKS: Shape = &[(4, Numbers(8, limits::TRANSFERS)), (5, Numbers(8, limits::TRANSFERS))];
const CONDITIONS: Shape = &[(1, List(size_of::<pb::Condition>(), limits::CONDITIONS))];
/// Each argument takes at least a byte of the argument block.
const LAUNCH: Shape = &[(3, List(size_of::<pb::Argument>(), limits::ARGUMENT_BYTES))];
const REPLAY: Shape = &[(2, List(size_of::<pb::Argument>(), limits::RECORDING_PARAMETERS))];
const GRANTS: Field = List(size_of::<pb::Grant>(), limits::GRANTS);
const SLOTS: Field = List(size_of::<pb::Slot>(), limits::RECORDING_SLOTS);
const FILTER: Field = Numbers(8, limits::FILTER_ENTRIES);
const DIMENSIONS: Field = Numbers(8, limits::TENSOR_RANK);

pub const TENSOR: Shape = &[(6, DIMENSIONS), (7, DIMENSIONS)];
pub const COMMAND: Shape = &[
    (3, Nested(TRANSFERS)),
    (5, Nested(LAUNCH)),
    (7, Nested(TRANSFERS)),
    (12, Nested(CONDITIONS)),
    (13, Nested(CONDITIONS)),
    (21, Nested(BLOCKS)),
    (22, Nested(REPLAY)),
];
/// The number of the commands in `SubmitRequest` and `CreateRecordingRequest`, and of the
/// tensors in `ExtendSetRequest`.
const SPLIT_FIELD: u32 = 3;

/// Returns the shape of an RPC's request. The lists that a [`Split`] leaves encoded do not expand.
pub fn shape_of(method: &str) -> Shape {
    match method {
        "Copy" | "PutSignal" => TRANSFERS,
        "CopyBlocks" => BLOCKS,
        "WaitMany" | "Test" => CONDITIONS,
        "Launch" => LAUNCH,
        "Replay" => REPLAY,
        "CreateRecording" => &[(2, SLOTS)],
        "Publish" | "PublishRange" => &[(5, GRANTS)],
        "ExtendSet" => &[(2, Numbers(8, limits::SET_BUFFERS))],
        "AddHashes" => &[(2, Numbers(4, limits::SET_TENSORS))],
        "RestoreSet" => &[(2, Numbers(4, limits::SET_BUFFERS))],
        "CommitSet" => &[(2, Map(limits::METADATA_BYTES)), (3, GRANTS)],
        "Subscribe" => &[(1, FILTER), (2, FILTER), (3, FILTER)],
        "StartProfiler" => &[(1, FILTER)],
        _ => &[],
    }
}

pub fn malformed(problem: impl std::fmt::Display) -> Error {
    Reason::MalformedMessage.because(problem.to_string())
}

/// Takes one field from `rest`. Returns its number, and its contents if it has a length.
#[inline]
fn next_field<'a>(rest: &mut &'a [u8]) -> Result<(u32, Option<&'a [u8]>)> {
    let (number, kind) = decode_key(rest).map_err(malformed)?;
    let mut contents = *rest;
    skip_field(kind, number, rest, DecodeContext::default()).map_err(malformed)?;
    if kind != WireType::LengthDelimited {
        return Ok((number, None));
    }
    decode_varint(&mut contents).map_err(malformed)?;
    Ok((number, Some(&contents[..contents.len() - rest.len()])))
}

/// Takes up to `most` short entries of the list `number` from `rest`, and returns their count. This
/// is several times faster than `next_field`, and only short entries can be very many.
fn skip_entries(rest: &mut &[u8], number: u32, most: usize) -> usize {
    let Ok(key @ ..0x80) = u8::try_from(number << 3 | WireType::LengthDelimited as u32) else {
        return 0;
    };
    let (bytes, mut position, mut count) = (*rest, 0, 0);
    let end = bytes.len();
    while count < most && position + 1 < end && bytes[position] == key {
        let length = bytes[position + 1] as usize;
        if length >= 0x80 || position + 2 + length > end {
            break;
        }
        (position, count) = (position + 2 + length, count + 1);
    }
    *rest = &bytes[position..];
    count
}

#[derive(Default)]
struct Tally {
    /// The count of each list, by its number. Protobuf joins the parts of a repeated message.
    counts: Vec<(u32, usize, Limit)>,
    decoded_bytes: usize,
    fields: usize,
}

impl Tally {
    /// Stops early after `most_fields`.
    fn add(&mut self, shape: Shape, mut rest: &[u8], most_fields: usize) -> Result<()> {
        while !rest.is_empty() && self.fields <= most_fields {
            self.fields += 1;
            let (number, contents) = next_field(&mut rest)?;
            let Some(&(_, field)) = shape.iter().find(|(it, _)| *it == number) else {
                self.fields += skip_entries(&mut rest, number, most_fields);
                continue;
            };
            let (count, bytes, limit) = match (field, contents) {
                (Nested(shape), Some(contents)) => {
                    self.add(shape, contents, most_fields)?;
                    continue;
                }
                (List(size, limit), Some(_)) => {
                    let more = skip_entries(&mut rest, number, most_fields);
                    self.fields += more;
                    (1 + more, (1 + more) * size, limit)
                }
                (Numbers(size, limit), None) => (1, size, limit),
                (Numbers(size, limit), Some(packed)) => {
                    self.fields += packed.len() / 8;
                    if self.fields > most_fields {
                        break;
                    }
                    let count = packed.iter().filter(|&&byte| byte < 0x80).count();
                    (count, count * size, limit)
                }
                (Map(limit), Some(mut entry)) => {
                    let mut text = 0;
                    while !entry.is_empty() {
                        text += next_field(&mut entry)?.1.map_or(0, <[u8]>::len);
                    }
                    (text + 8, text + MAP_ENTRY_BYTES, limit)
                }
                // The decoder refuses a field of the wrong type.
                (_, None) => continue,
            };
            self.decoded_bytes += bytes;
            let is_same = |it: &&mut (u32, usize, Limit)| it.0 == number && it.2.most == limit.most;
            match self.counts.iter_mut().find(is_same) {
                Some((_, total, _)) => *total += count,
                None => self.counts.push((number, count, limit)),
            }
        }
        Ok(())
    }
}

/// Whether the message has so many fields that it should be decoded as long work.
pub fn is_long(shape: Shape, message: &[u8]) -> bool {
    let mut tally = Tally::default();
    message.len() > UNCOUNTED_BYTES
        && tally.add(shape, message, QUICK_FIELDS).is_ok()
        && tally.fields > QUICK_FIELDS
}

/// Checks each count, and returns the memory that the message's lists will take.
pub fn check(shape: Shape, message: &[u8]) -> Result<usize> {
    if shape.is_empty() {
        return Ok(0);
    }
    let mut tally = Tally::default();
    tally.add(shape, message, usize::MAX)?;
    if tally.decoded_bytes > HARMLESS_BYTES {
        tally.counts.iter().try_for_each(|&(_, count, limit)| limit.check(count).map(drop))?;
    }
    Ok(tally.decoded_bytes)
}

/// Decodes one entry of a [`Split`].
#[inline]
pub fn decode<M: Message + Default>(shape: Shape, entry: Bytes) -> Result<M> {
    if entry.len() > UNCOUNTED_BYTES {
        check(shape, &entry)?;
    }
    M::decode(entry).map_err(malformed)
}

/// A request whose long list stays encoded, so that its entries can be decoded one at a time.
pub struct Split<M> {
    /// The other fields.
    pub head: M,
    pub entries: Entries,
}

#[derive(Default)]
pub struct Entries {
    message: Bytes,
    position: usize,
    count: usize,
}

impl<M: Message + Default> Split<M> {
    pub fn decode(message: Bytes) -> Result<Self> {
        let (mut head, mut count, mut rest) = (M::default(), 0, &message[..]);
        while !rest.is_empty() {
            let field = rest;
            match next_field(&mut rest)? {
                (SPLIT_FIELD, Some(_)) => {
                    count += 1 + skip_entries(&mut rest, SPLIT_FIELD, usize::MAX)
                }
                _ => head.merge(&field[..field.len() - rest.len()]).map_err(malformed)?,
            }
        }
        let message = if count == 0 { Bytes::new() } else { message };
        Ok(Self { head, entries: Entries { message, position: 0, count } })
    }
}

impl Entries {
    pub fn encoded_bytes(&self) -> usize {
        self.message.len()
    }
}

impl Iterator for Entries {
    type Item = Bytes;

    #[inline]
    fn next(&mut self) -> Option<Bytes> {
        self.count = self.count.checked_sub(1)?;
        let mut rest = &self.message[self.position..];
        let entry = loop {
            if let (SPLIT_FIELD, Some(entry)) = next_field(&mut rest).ok()? {
                break self.message.slice_ref(entry);
            }
        };
        self.position = self.message.len() - rest.len();
        if self.count == 0 {
            self.message = Bytes::new();
        }
        Some(entry)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.count, Some(self.count))
    }
}

impl ExactSizeIterator for Entries {}

#[cfg(test)]
mod tests {
    use prost_types::field_descriptor_proto::Label;
    use prost_types::{DescriptorProto, FileDescriptorSet};

    use super::*;

    fn check_shape(messages: &[&DescriptorProto], name: &str, shape: Shape) {
        let is_it = |it: &&&DescriptorProto| name.strip_prefix(".npud.v1.") == Some(it.name());
        for field in messages.iter().find(is_it).iter().flat_map(|message| &message.field) {
            let number = field.number().cast_unsigned();
            let stated = shape.iter().find(|(it, _)| *it == number).map(|(_, field)| *field);
            let inner = match (field.label() == Label::Repeated, stated, field.name()) {
                (true, None, "commands") if number == SPLIT_FIELD => COMMAND,
                (true, None, "tensors") if number == SPLIT_FIELD => TENSOR,
                (false, Some(Nested(inner)), _) => inner,
                (true, Some(List(..) | Numbers(..) | Map(_)), _) | (false, None, _) => &[],
                _ => panic!("the table is wrong about {name}.{}", field.name()),
            };
            check_shape(messages, field.type_name(), inner);
        }
    }

    #[test]
    fn the_table_has_every_list_of_every_request() {
        let files = FileDescriptorSet::decode(npud_proto::DESCRIPTORS).unwrap().file;
        let messages: Vec<_> = files.iter().flat_map(|file| &file.message_type).collect();
        for method in files.iter().flat_map(|file| &file.service).flat_map(|it| &it.method) {
            check_shape(&messages, method.input_type(), shape_of(method.name()));
        }
    }

    #[test]
    fn the_parts_of_a_repeated_message_count_together() {
        let transfers = vec![pb::Transfer::default(); 40_000];
        let copy = pb::command::Kind::Copy(pb::CopyRequest { transfers, ..Default::default() });
        let once = pb::Command { kind: Some(copy), external_id: 0 }.encode_to_vec();
        assert_eq!(check(COMMAND, &once).unwrap(), 40_000 * size_of::<pb::Transfer>());
        let error = check(COMMAND, &once.repeat(2)).unwrap_err();
        assert!(error.to_string().contains("80000 is over the limit of 65536"), "{error}");
    }

    #[test]
    fn a_split_gives_what_prost_decodes_at_every_length() {
        let mark = pb::MarkRequest { text: "x".repeat(200), ..Default::default() };
        let command = pb::Command { kind: Some(pb::command::Kind::Mark(mark)), external_id: 9 };
        let commands = vec![command.clone(), pb::Command::default(), command];
        let batch = pb::SubmitRequest { stream: 1, commands, cancel: true, ..Default::default() };
        let encoded = Bytes::from(batch.encode_to_vec());
        for cut in (0..=encoded.len()).map(|length| encoded.slice(..length)) {
            let split = Split::decode(cut.clone()).ok().map(|Split { head, entries }| {
                let commands = entries.map(|entry| decode(COMMAND, entry).unwrap()).collect();
                pb::SubmitRequest { commands, ..head }
            });
            assert_eq!(split, pb::SubmitRequest::decode(cut).ok());
        }
    }
}
