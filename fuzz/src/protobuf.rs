//! Changes one field of a protobuf message of any schema, and keeps the lengths around it right.

use std::collections::BTreeMap;
use std::sync::Mutex;

use fastrand::Rng;
use prost::encoding::{decode_varint, encode_varint};

use crate::mutate::number_after;

const MAX_DEPTH: usize = 24;

/// For each path of tags, a field that was seen there, to be grafted onto another message.
static SEEN: Mutex<BTreeMap<Vec<u64>, Field>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
struct Field {
    key: u64,
    value: Value,
}

#[derive(Clone)]
enum Value {
    Number(u64),
    Fixed(Vec<u8>),
    Bytes(Vec<u8>),
    Message(Vec<Field>),
}

/// Whatever parses as a message is taken for one.
fn parse(mut data: &[u8], depth: usize) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !data.is_empty() {
        let key = decode_varint(&mut data).ok().filter(|key| (1..128).contains(&(key >> 3)))?;
        let value = match key & 7 {
            0 => Value::Number(decode_varint(&mut data).ok()?),
            1 => Value::Fixed(data.split_off(..8)?.to_vec()),
            5 => Value::Fixed(data.split_off(..4)?.to_vec()),
            2 => {
                let length = decode_varint(&mut data).ok()?;
                let bytes = data.split_off(..length as usize)?;
                let nested = (depth < MAX_DEPTH).then(|| parse(bytes, depth + 1)).flatten();
                nested.map_or_else(|| Value::Bytes(bytes.to_vec()), Value::Message)
            }
            _ => return None,
        };
        fields.push(Field { key, value });
    }
    Some(fields)
}

fn encode(fields: &[Field]) -> Vec<u8> {
    let mut data = Vec::new();
    let delimited = |bytes: &[u8], data: &mut Vec<u8>| {
        encode_varint(bytes.len() as u64, data);
        data.extend(bytes);
    };
    for Field { key, value } in fields {
        encode_varint(*key, &mut data);
        match value {
            Value::Number(number) => encode_varint(*number, &mut data),
            Value::Fixed(bytes) => data.extend(bytes),
            Value::Bytes(bytes) => delimited(bytes, &mut data),
            Value::Message(fields) => delimited(&encode(fields), &mut data),
        }
    }
    data
}

/// The number of fields at any depth.
fn count(fields: &[Field]) -> usize {
    fields.iter().map(|x| if let Value::Message(x) = &x.value { 1 + count(x) } else { 1 }).sum()
}

pub fn mutate(data: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let mut fields = parse(data, 0)?;
    let chosen = rng.choice(0..count(&fields))?;
    descend(&mut fields, chosen, &mut Vec::new(), rng);
    Some(encode(&fields))
}

/// Changes the field that is `chosen`, counting depth first.
fn descend(fields: &mut Vec<Field>, mut chosen: usize, path: &mut Vec<u64>, rng: &mut Rng) {
    for index in 0..fields.len() {
        let size = count(&fields[index..=index]);
        if chosen >= size {
            chosen -= size;
            continue;
        }
        path.push(fields[index].key);
        return match &mut fields[index].value {
            Value::Message(inner) if chosen > 0 => descend(inner, chosen - 1, path, rng),
            _ => change(fields, index, path, rng),
        };
    }
}

fn change(fields: &mut Vec<Field>, index: usize, path: &[u64], rng: &mut Rng) {
    let seen = SEEN.lock().unwrap().insert(path.to_vec(), fields[index].clone());
    let seen = seen.unwrap_or_else(|| fields[index].clone());
    match (rng.u8(..10), &mut fields[index].value) {
        (0, _) => _ = fields.remove(index),
        (1, _) => fields.insert(index, seen),
        (2.., Value::Number(number)) => *number = number_after(*number as i64, rng) as u64,
        (3.., Value::Fixed(bytes)) => change_word(bytes, rng),
        (6.., Value::Bytes(bytes)) if !bytes.iter().all(u8::is_ascii_graphic) => {
            change_word(bytes, rng)
        }
        _ => fields[index] = seen,
    }
}

/// Bytes may be int64s, float32s or packed variable-length integers.
fn change_word(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let floats = [0.0, -1.0, 0.5, 1e-30, 3e9, 1e30, f32::INFINITY, f32::NAN];
    match (bytes.len() % 8, rng.u8(..4)) {
        (0, 1..) if !bytes.is_empty() => {
            let at = rng.usize(..bytes.len() / 8);
            let word = &mut bytes.as_chunks_mut().0[at];
            *word = number_after(i64::from_le_bytes(*word), rng).to_le_bytes();
        }
        (0 | 4, _) if !bytes.is_empty() => {
            let at = rng.usize(..bytes.len() / 4);
            bytes.as_chunks_mut().0[at] = floats[rng.usize(..floats.len())].to_le_bytes();
        }
        _ => *bytes = crate::mutate::varint(bytes, rng).unwrap_or_default(),
    }
}
