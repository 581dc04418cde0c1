//! No client can harm another, or lose its memory by timing out.

mod charges;
mod connecting;
mod descriptors;
mod driver_trouble;
mod dropped_calls;
mod ends;
mod events;
mod logging;
mod order;
mod pipelining;
mod transport;
mod turns;
