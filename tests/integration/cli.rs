//! The commands other than `weir serve`.

mod commands;
mod replay;
mod test;
