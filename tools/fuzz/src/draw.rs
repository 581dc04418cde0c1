//! Turns a fuzzer's bytes into choices, for targets whose input has too much structure for the
//! fuzzer to find. When the bytes run out, each choice is the first option.

use bytes::Buf;
use sha2::{Digest, Sha512};

pub struct Draw<'a>(pub &'a [u8]);

impl<'a> Draw<'a> {
    pub fn byte(&mut self) -> u8 {
        self.0.try_get_u8().unwrap_or(0)
    }

    pub fn flag(&mut self) -> bool {
        self.byte() % 2 == 1
    }

    /// True one time in sixteen.
    pub fn rarely(&mut self) -> bool {
        self.byte() % 16 == 15
    }

    pub fn one_of<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()].clone()
    }

    /// Mostly a small number, and otherwise one near a power of two or near the maximum.
    pub fn u64(&mut self) -> u64 {
        match self.byte() % 16 {
            0..6 => 4 * u64::from(self.byte() % 8),
            6..11 => self.byte().into(),
            11 | 12 => self.0.try_get_u16_le().unwrap_or(0).into(),
            13 => (1 << (self.byte() % 64)) + u64::from(self.byte() % 3) - 1,
            14 => u64::MAX - u64::from(self.byte()),
            _ => self.0.try_get_u64_le().unwrap_or(0),
        }
    }

    #[allow(clippy::cast_possible_truncation)]
    pub fn u32(&mut self) -> u32 {
        self.u64() as u32
    }

    pub fn i32(&mut self) -> i32 {
        self.u32().cast_signed()
    }

    /// An enum's value from 1 to `last`, or rarely any number.
    pub fn variant(&mut self, last: u8) -> i32 {
        if self.rarely() { self.i32() } else { (1 + self.byte() % last).into() }
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(most.min(self.0.len()));
        taken
    }

    pub fn text(&mut self) -> String {
        let length = self.byte() % 8;
        let text = String::from_utf8_lossy(self.bytes(length.into()));
        text.repeat(if self.rarely() { self.byte().into() } else { 1 })
    }

    pub fn unless_rare<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (!self.rarely()).then(|| make(self))
    }

    pub fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.flag().then(|| make(self))
    }

    /// Mostly one to three items.
    pub fn list<T>(&mut self, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        let count = if self.rarely() { self.byte() % 40 } else { 1 + self.byte() % 3 };
        (0..count).map(|_| make(self)).collect()
    }
}

/// Seeds for a target that draws its input.
pub fn random_seeds() -> Vec<Vec<u8>> {
    (0..=u8::MAX).map(|seed| Sha512::digest([seed]).to_vec()).collect()
}
