//! Events for the monitor. Each is written with the change it tells of, and deleted once recorded.

use llm_batcher_base::event::{Event, Fact};

use super::tx::{Json, Result, Tx};

const MOST_BYTES: usize = 256 << 10;

/// The oldest events.
#[derive(Debug, Default)]
pub struct Outbox {
    pub events: Vec<Event>,
    /// What to clear them by.
    pub mark: i64,
    pub has_more: bool,
}

impl Tx<'_> {
    pub fn emit(&self, company: &str, fact: Fact) -> Result<()> {
        let event = Event { id: String::new(), at: self.now, company: company.into(), fact };
        self.effects.borrow_mut().events = true;
        self.run("INSERT INTO outbox (event) VALUES (?)", [Json(event)]).map(drop)
    }

    pub fn outbox(&self) -> Result<Outbox> {
        let (mut outbox, mut bytes) = (Outbox::default(), 0);
        let sql =
            "SELECT id, source || ':' || id, event, length(event) FROM outbox, meta ORDER BY id";
        self.each(sql, [], |row| {
            let (number, id, Json(event), length): (i64, String, Json<Event>, u32) =
                row.try_into()?;
            outbox.events.push(Event { id, ..event });
            (outbox.mark, bytes) = (number, bytes + length as usize);
            outbox.has_more = bytes >= MOST_BYTES;
            Ok(!outbox.has_more)
        })?;
        Ok(outbox)
    }

    pub fn clear_outbox(&self, mark: i64) -> Result<()> {
        self.run("DELETE FROM outbox WHERE id <= ?", [mark]).map(drop)
    }
}
