//! The error of work that ends in a message, and that no caller tells apart from others.

pub type Failure = Box<dyn std::error::Error + Send + Sync>;
