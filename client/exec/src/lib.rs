//! The library that `npud exec` puts in the place of CANN's.
