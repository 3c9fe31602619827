//! Notes in a copied store which machine it came from, since the files that its tasks read are there.

use std::collections::BTreeSet;

use llm_batcher_store::values;

use super::{Result, Sql};
use crate::queue::job::PromptSource;
use crate::spec::SpecBody;

/// Binds to `machine` the routes on which any job reads files. Elsewhere their paths lead to others.
pub fn bind_to_machine(sql: Sql<'_>, machine: &str) -> Result<()> {
    let templated = "SELECT sources.body, specs.body
        FROM jobs JOIN specs ON hash = spec LEFT JOIN sources ON jobs.id = job";
    let routes = sql.query(templated, &[], |row| {
        let (source, spec): (Option<PromptSource>, SpecBody) = (row.json(), row.json()?);
        (source.is_some_and(|it| it.may_read_files()) || spec.has_attachments)
            .then_some(spec.destination.route)
    })?;
    for route in routes.into_iter().flatten().collect::<BTreeSet<_>>() {
        let change = values![&route, format!("{route}@{machine}")];
        sql.execute("UPDATE sender_queues SET route = ?2 WHERE route = ?1", &change)?;
        // A spec is known by the hash that it is stored under, whatever its body.
        let in_specs =
            r#"UPDATE specs SET body = replace(body, '"route":"' || ?1, '"route":"' || ?2)"#;
        sql.execute(in_specs, &change)?;
    }
    Ok(())
}
