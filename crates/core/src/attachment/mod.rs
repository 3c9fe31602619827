//! A picture or a scanned PDF that goes to the model beside a task's text.

pub mod blobs;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::policy::packing::Size;

/// Claude shrinks a picture to this.
const CLAUDE_PICTURE_TOKENS: u32 = 4_784;
const GEMINI_PICTURE_TOKENS: u32 = 1_120;
/// Vendors send a picture of each page, and its text besides. This is a page at 150 dots to the inch, and some text.
const PAGE_TOKENS: u32 = 3_000;

/// What a file is, and what its tokens depend on.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Media {
    Image { media_type: String, width: u32, height: u32 },
    Pdf { pages: u32 },
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attachment {
    /// Of its bytes, which [`blobs`] keeps under this name.
    pub digest: String,
    pub media: Media,
    /// Those bytes, once its request is about to leave.
    #[serde(skip)]
    pub base64: Arc<str>,
}

impl Media {
    /// `None` unless `bytes` begin as a picture of a kind that the vendors take.
    pub fn of_image(bytes: &[u8]) -> Option<Self> {
        use imagesize::ImageType;
        let media_type = match imagesize::image_type(bytes).ok()? {
            ImageType::Png => "image/png",
            ImageType::Jpeg => "image/jpeg",
            ImageType::Webp => "image/webp",
            ImageType::Gif => "image/gif",
            _ => return None,
        };
        let size = imagesize::blob_size(bytes).ok()?;
        let (width, height) = (size.width.try_into().ok()?, size.height.try_into().ok()?);
        Some(Self::Image { media_type: media_type.into(), width, height })
    }

    pub fn is_pdf(&self) -> bool {
        matches!(self, Self::Pdf { .. })
    }

    pub fn media_type(&self) -> &str {
        match self {
            Self::Image { media_type, .. } => media_type,
            Self::Pdf { .. } => "application/pdf",
        }
    }

    /// The most that `model` is likely to count for it.
    pub fn tokens(&self, model: &str) -> u32 {
        match *self {
            Self::Image { .. } if model.contains("gemini") => GEMINI_PICTURE_TOKENS,
            Self::Image { width, height, .. } => {
                picture_tokens(width, height, model.contains("claude"))
            }
            Self::Pdf { pages } => pages.saturating_mul(PAGE_TOKENS),
        }
    }
}

impl Attachment {
    pub fn data_url(&self) -> String {
        format!("data:{};base64,{}", self.media.media_type(), self.base64)
    }
}

/// Models count a picture in square patches. For any but Claude this is OpenAI's rule, which is the dearest.
pub fn picture_tokens(width: u32, height: u32, is_claude: bool) -> u32 {
    let patches = |side: u32| width.div_ceil(side).saturating_mul(height.div_ceil(side));
    match is_claude {
        true => patches(28).min(CLAUDE_PICTURE_TOKENS),
        false => (1.2 * f64::from(patches(32))).ceil() as u32,
    }
}

/// What `attachments` add to a prompt for `model`.
pub fn size(attachments: &[Attachment], model: &str) -> Size {
    attachments.iter().map(|it| Size { tokens: it.media.tokens(model), characters: 0 }).sum()
}
