//! Training: the `oarlock train` command in real processes, and its parts on threads.

mod corpus;
mod data;
mod export;
mod generate;
mod gpus;
mod hub;
mod inputs;
mod job;
mod layouts;
mod llama;
mod optim;
mod plans;
mod recovery;
mod terminal;
mod watching;
