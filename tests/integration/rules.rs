//! What rule files can say, and what a caller then gets.

mod recipes;
mod scenarios;
mod spelling;
mod telling;
