//! Joining a job, and the communicators between its ranks.
