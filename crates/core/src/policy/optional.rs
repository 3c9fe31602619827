//! The optional parts of a request, which some servers reject.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Optional {
    /// Asking for usage in a stream.
    StreamUsage,
    Streaming,
    CacheMarks,
    /// The usual name of the output cap. Without it, the other name is used.
    CapName,
    /// The provider's configured one, in a call of an API that has none.
    Temperature,
    /// A caller's `store: false`.
    Store,
    /// Requests outside the Batch API, which an Azure batch deployment refuses.
    LiveRequests,
}

/// The parts that a server has rejected, and that are left out from then on.
pub type Omitted = BTreeSet<Optional>;
