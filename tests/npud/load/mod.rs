//! No client can harm another, or lose its memory by timing out.

mod charges;
mod driver_trouble;
mod ends;
mod events;
mod turns;
