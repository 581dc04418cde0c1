//! How calls run and end: blocking, asyncio, closing and forks.

pub mod call;
pub mod doorbell;
pub mod process;
pub mod region;
pub mod session;
