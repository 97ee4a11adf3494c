//! What ships in `deploy/` and `config/`.
