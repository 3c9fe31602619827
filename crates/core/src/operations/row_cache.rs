//! The rows that a transaction has loaded, so that each is read and written at most once.

use std::collections::HashMap;
use std::hash::Hash;

/// Rows by their keys, each with whether it differs from the stored one.
pub struct RowCache<K, V>(HashMap<K, (V, bool)>);

impl<K, V> Default for RowCache<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq, V: PartialEq> RowCache<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.0.get(key).map(|(value, _)| value)
    }

    /// Adds a row as it is stored, unless it is cached already.
    pub fn keep(&mut self, key: K, value: V) {
        self.0.entry(key).or_insert((value, false));
    }

    pub fn set(&mut self, key: K, value: V) {
        if self.get(&key) != Some(&value) {
            self.0.insert(key, (value, true));
        }
    }

    pub fn change(&mut self, key: &K) -> Option<&mut V> {
        let (value, changed) = self.0.get_mut(key)?;
        *changed = true;
        Some(value)
    }

    pub fn take_changed(&mut self) -> impl Iterator<Item = (&K, &V)> {
        let rows = self.0.iter_mut();
        rows.filter_map(|(key, (value, changed))| std::mem::take(changed).then_some((key, &*value)))
    }
}
