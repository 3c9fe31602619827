//! The names by which providers refer to each other, and by which calls refer to them.

use super::Config;
use super::sections::{Mistake, require};

impl Config {
    /// The providers that stand in for the one of this `name`, in order. Each is followed by its own.
    pub fn fallbacks(&self, name: &str) -> Vec<&str> {
        let of = |name: &str| {
            self.providers.get(name).into_iter().flat_map(|it| it.fallback.iter().rev())
        };
        let (mut found, mut ahead) = (Vec::new(), Vec::from_iter(of(name)));
        while let Some(next) = ahead.pop() {
            if !found.contains(&next.as_str()) {
                found.push(next.as_str());
                ahead.extend(of(next));
            }
        }
        found
    }

    pub(super) fn check_fallbacks(&self, name: &str) -> Result<(), Mistake> {
        if let Some(unknown) =
            self.providers[name].fallback.iter().find(|it| !self.providers.contains_key(*it))
        {
            let known: Vec<&str> = self.providers.keys().map(String::as_str).collect();
            return require(
                false,
                "fallback",
                &format!("no provider is named `{unknown}`; use one of {}", known.join(", ")),
            );
        }
        let chain = self.fallbacks(name);
        let advice = format!(
            "leads back to `{name}` in a cycle ({name}, {}); take one link out",
            chain.join(", ")
        );
        require(!chain.contains(&name), "fallback", &advice)
    }

    pub(super) fn check_aliases(&self, name: &str) -> Result<(), Mistake> {
        for alias in &self.providers[name].aliases {
            let mut others = self.providers.iter().filter(|(other, _)| *other != name);
            let provider = others.find(|(other, it)| {
                *other == alias || it.model.as_ref() == Some(alias) || it.aliases.contains(alias)
            });
            let group = || self.groups.contains_key(alias).then(|| "a group".to_owned());
            if let Some(meaning) =
                provider.map(|(other, _)| format!("provider `{other}`")).or_else(group)
            {
                return require(
                    false,
                    "aliases",
                    &format!("`{alias}` means {meaning} too; keep it in one place"),
                );
            }
        }
        Ok(())
    }
}
