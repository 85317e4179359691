//! The derive macro for `Tree`.
