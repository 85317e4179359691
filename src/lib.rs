//! Distributed auto-parallel training.
