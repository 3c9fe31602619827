//! Whether a job's model takes pictures and PDFs. If it does not, the job's other attachments fail without a request,
//! and its texts go on.

use serde::{Deserialize, Serialize};

use crate::attachment::Media;
use crate::policy::health::Signal;

/// Rejections, with none accepted, that are no longer put down to the files themselves.
const REJECTIONS: u32 = 9;
/// What a rejection counts for if it says that the model takes only text. Its words may yet be about one file.
const STATED_REJECTION: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum MediaRefusal {
    /// The provider said that the model takes only text.
    Stated,
    /// It rejected the request, and named no other cause.
    Suspected,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct MediaSupport {
    images: Support,
    pdfs: Support,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Support {
    has_worked: bool,
    rejections: u32,
}

impl MediaSupport {
    pub fn is_unknown(&self) -> bool {
        *self == Self::default()
    }

    /// Takes in the end of a request that had these media `attached`.
    pub fn observe(&mut self, attached: &[Media], signal: &Signal, refusal: Option<MediaRefusal>) {
        // Of a mix, the PDF is the likelier to have been refused.
        let support = match attached.iter().map(Media::is_pdf).max() {
            None => return,
            Some(true) => &mut self.pdfs,
            Some(false) => &mut self.images,
        };
        match refusal {
            Some(MediaRefusal::Stated) => support.rejections += STATED_REJECTION,
            Some(MediaRefusal::Suspected) => support.rejections += 1,
            None if *signal == Signal::Answered => {
                *support = Support { has_worked: true, rejections: 0 }
            }
            None => {}
        }
    }

    pub fn refuses(&self, media: &Media) -> bool {
        let support = if media.is_pdf() { self.pdfs } else { self.images };
        !support.has_worked && support.rejections >= REJECTIONS
    }
}
