//! Hands finished tasks back: in pages to a host, and in a file to a person.

pub mod output;
pub mod page;
