//! Variables in, settings out. Nothing here connects to anything.
