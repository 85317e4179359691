//! Compiled functions, loops, branches and arrays.

mod arrays;
mod branches;
mod check;
mod errors;
mod functions;
mod fusion;
mod gradients;
mod loops;
mod memory;
mod optimizers;
mod text;
mod transfers;

pub use check::without_sizes;
