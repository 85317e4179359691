//! Starts and watches the ranks of a job.
