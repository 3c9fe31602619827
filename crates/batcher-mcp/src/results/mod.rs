//! Hands finished tasks back: in pages to a host, and in a file to a person.

mod counts;
pub mod findings;
pub mod output;
pub mod page;
pub mod report;
pub mod score;
mod sheets;
