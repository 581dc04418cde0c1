//! Resident sets.

mod set;

mod contents;

mod draft;
mod manage;
mod tensor;
