//! The console and the API page, in a real browser and through the routes behind them.

mod browser;
mod pages;
mod routes;
