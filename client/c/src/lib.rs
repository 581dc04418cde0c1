//! libnpud: npud's C library, for programs that have their own CANN.
