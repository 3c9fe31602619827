//! The accounts and profiles that a transaction works on. Nearly every operation changes them, so each is
//! read once, changed in memory, and written at the end.
//!
//! The few queries whose results depend on those changes are made here too, and write them first.

use std::collections::HashMap;
use std::hash::Hash;

use llm_batcher_base::snapshot::TroubleKind;
use llm_batcher_base::time::{DAY, MINUTE, Millis};

use crate::cost::bill::Bill;
use crate::messages;
use crate::profile::Profiles;
use crate::queue::AccountId;
use crate::queue::accounts::{Accounts, CompanyAccount, Pool};
use crate::spec::Spec;
use crate::storage::jobs::NextIds;
use crate::storage::lanes::Contender;
use crate::storage::profiles::StoredProfile;
use crate::storage::{Moment, Result, Sql, accounts, jobs, lanes, profiles};

/// A profile that has learnt nothing is written only this often, to show that it is in use.
const PROFILE_REFRESH: Millis = MINUTE;

pub struct Rows<'a> {
    sql: Sql<'a>,
    moment: Moment,
    pools: Cache<String, Pool>,
    companies: Cache<AccountId, CompanyAccount>,
    /// Today's, by company.
    bills: Cache<String, Bill>,
    profiles: Cache<String, StoredProfile>,
    /// What was wrong with each pool when it was read.
    troubles: HashMap<String, Option<TroubleKind>>,
    /// Unfinished tasks that the stored pools do not count yet.
    added_tasks: i64,
    /// Several companies are in line, so their order depends on what each has just been charged.
    is_contested: bool,
}

impl<'a> Rows<'a> {
    pub fn new(sql: Sql<'a>, moment: Moment) -> Self {
        Self {
            sql,
            moment,
            pools: Cache::default(),
            companies: Cache::default(),
            bills: Cache::default(),
            profiles: Cache::default(),
            troubles: HashMap::new(),
            added_tasks: 0,
            is_contested: false,
        }
    }

    /// A copy, to be given to [`Self::save_accounts`] before any task is saved.
    pub fn accounts(&mut self, id: AccountId) -> Result<Option<Accounts>> {
        self.load_accounts(id)?;
        let copy = |company: &CompanyAccount| {
            let (pool, today) = (self.pools.get(&company.pool)?, self.bills.get(&company.company)?);
            Some(Accounts { pool: pool.clone(), company: company.clone(), today: *today })
        };
        Ok(self.companies.get(&id).and_then(copy))
    }

    pub fn save_accounts(&mut self, Accounts { pool, company, today }: Accounts) {
        self.bills.set(company.company.clone(), today);
        self.pools.set(pool.key.clone(), pool);
        self.companies.set(company.id, company);
    }

    pub fn load_accounts(&mut self, id: AccountId) -> Result<()> {
        if self.companies.get(&id).is_none()
            && let Some(found) = accounts::load(self.sql, id, self.moment.wall / DAY)?
        {
            self.troubles.entry(found.pool.key.clone()).or_insert(trouble(&found.pool));
            self.bills.keep(found.company.company.clone(), found.today);
            self.pools.keep(found.pool.key.clone(), found.pool);
            self.companies.keep(id, found.company);
        }
        Ok(())
    }

    /// Says whether an account may have ready tasks, and so stands in line.
    pub fn set_busy(&mut self, account: AccountId, busy: bool) -> Result<()> {
        self.load_accounts(account)?;
        if self.companies.get(&account).is_some_and(|company| company.busy != busy)
            && let Some(company) = self.companies.change(&account)
        {
            company.busy = busy;
            if busy {
                self.write_companies()?;
            }
        }
        Ok(())
    }

    pub fn count_unfinished(&mut self, account: AccountId, more: i64) -> Result<()> {
        self.load_accounts(account)?;
        if let Some(company) = self.companies.change(&account)
            && let Some(pool) = self.pools.change(&company.pool)
        {
            company.unfinished += more;
            pool.unfinished += more;
            self.added_tasks += more;
        }
        Ok(())
    }

    /// The busy account of `pool` with the least service, of those that come `after` another.
    pub fn next_contender(
        &mut self,
        pool: &str,
        after: Option<&Contender>,
    ) -> Result<Option<Contender>> {
        if self.is_contested && after.is_none() {
            self.write_companies()?;
        }
        let contender = lanes::next_contender(self.sql, pool, after)?;
        self.is_contested = contender.as_ref().is_some_and(|contender| !contender.is_alone);
        Ok(contender)
    }

    /// `job` and `spec` are the keys of a job that is about to be stored, if there is one.
    pub fn next_ids(&self, job: &str, spec: Option<&str>) -> Result<NextIds> {
        let stored = jobs::next_ids(self.sql, job, spec)?;
        Ok(NextIds { unfinished: stored.unfinished + self.added_tasks, ..stored })
    }

    pub fn unfinished_by_company(&mut self) -> Result<HashMap<String, i64>> {
        self.write_companies()?;
        accounts::unfinished_by_company(self.sql)
    }

    /// The pools that have met trouble or come out of it.
    pub fn pools_with_new_health(&self) -> impl Iterator<Item = &Pool> {
        self.troubles
            .iter()
            .filter_map(|(key, before)| self.pools.get(key).filter(|pool| trouble(pool) != *before))
    }

    /// A copy, to be given to [`Self::save_profiles`].
    pub fn profiles(&mut self, spec: &Spec, company: &str) -> Result<Profiles> {
        let keys = spec.profile_keys(company);
        if keys.iter().any(|key| self.profiles.get(key).is_none()) {
            let unknown = keys.clone().map(|key| (key, StoredProfile::default()));
            for (key, profile) in profiles::load(self.sql, &keys)?.into_iter().chain(unknown) {
                self.profiles.keep(key, profile);
            }
        }
        let [instructions, model, company] = keys
            .map(|key| self.profiles.get(&key).map(|it| it.profile.clone()).unwrap_or_default());
        Ok(Profiles { instructions, model, company })
    }

    pub fn save_profiles(&mut self, spec: &Spec, company: &str, profiles: Profiles) {
        let (batch_warning, schema_warning) = (
            messages::batch_warning(&profiles.instructions, spec),
            messages::schema_warning(&profiles, spec),
        );
        let changed = [
            (profiles.instructions, batch_warning),
            (profiles.model, None),
            (profiles.company, schema_warning),
        ];
        for (key, (profile, warning)) in spec.profile_keys(company).into_iter().zip(changed) {
            let before = self.profiles.get(&key).cloned().unwrap_or_default();
            // The other two are left to age, so that what a provider once rejected is tried again in time.
            let is_stale = key == spec.profile
                && (self.moment.now - before.used_at >= PROFILE_REFRESH
                    || warning != before.warning);
            if profile != before.profile || is_stale {
                let (company, used_at) = (company.into(), self.moment.now);
                self.profiles.set(key, StoredProfile { profile, company, warning, used_at });
            }
        }
    }

    pub fn write_all(mut self) -> Result<()> {
        self.write_companies()?;
        accounts::save_pools(self.sql, self.pools.take_changed().map(|(_, pool)| pool))?;
        accounts::save_bills(self.sql, self.moment.wall / DAY, self.bills.take_changed())?;
        profiles::save(self.sql, self.profiles.take_changed())
    }

    fn write_companies(&mut self) -> Result<()> {
        accounts::save_companies(self.sql, self.companies.take_changed().map(|(_, it)| it))
    }
}

fn trouble(pool: &Pool) -> Option<TroubleKind> {
    pool.health.trouble().map(|(kind, ..)| kind)
}

/// Rows by their keys, each with whether it differs from the stored one.
#[derive(Default)]
struct Cache<K, V>(HashMap<K, (V, bool)>);

impl<K: Hash + Eq, V: PartialEq> Cache<K, V> {
    fn get(&self, key: &K) -> Option<&V> {
        self.0.get(key).map(|(value, _)| value)
    }

    /// Adds a row as it is stored, unless it is cached already.
    fn keep(&mut self, key: K, value: V) {
        self.0.entry(key).or_insert((value, false));
    }

    fn set(&mut self, key: K, value: V) {
        if self.get(&key) != Some(&value) {
            self.0.insert(key, (value, true));
        }
    }

    fn change(&mut self, key: &K) -> Option<&mut V> {
        let (value, changed) = self.0.get_mut(key)?;
        *changed = true;
        Some(value)
    }

    fn take_changed(&mut self) -> impl Iterator<Item = (&K, &V)> {
        let rows = self.0.iter_mut();
        rows.filter_map(|(key, (value, changed))| std::mem::take(changed).then_some((key, &*value)))
    }
}
