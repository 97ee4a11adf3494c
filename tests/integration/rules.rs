//! Rule files, from loading to reloading, and the commands that read them.

mod commands;
mod recipes;
mod reloading;
mod replaying;
mod scenarios;
mod spelling;
mod telling;
mod testing;
