//! What one process brings to the queue: its configuration, providers and folders.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use llm_batcher_base::config::Tier;
use llm_batcher_base::config::{Company, Config};
use llm_batcher_base::places;
use llm_batcher_base::snapshot::Launch;
use llm_batcher_store::Location;
use parking_lot::RwLock;

use crate::digest::digest;
use crate::provider::{Endpoint, Endpoints};

use crate::roots::Roots;
use crate::spec::Cheaper;
use crate::spec::Destination;
use crate::task::Error;

pub const DEFAULT_COMPANY: &str = "default";

/// The part of the configuration that can be reloaded. Copies share it.
#[derive(Debug, Clone)]
pub struct Companies(Arc<RwLock<Arc<BTreeMap<String, Company>>>>);

impl Companies {
    pub fn now(&self) -> Arc<BTreeMap<String, Company>> {
        Arc::clone(&self.0.read())
    }
}

#[derive(Debug, Clone)]
pub struct Setup {
    /// As it was at the start.
    pub config: Config,
    pub companies: Companies,
    pub data_dir: PathBuf,
    pub location: Location,
    /// Names this machine, where others may share the store.
    pub machine: Option<String>,
    pub endpoints: Endpoints,
    pub roots: Roots,
    /// False for a process that will not stay long enough to finish other submitters' requests.
    pub sends_for_peers: bool,
    /// Without one nothing empties the outbox, so its events go when their jobs do.
    pub has_monitor: bool,
    /// The program that renders templates when it is started with `WORKER_COMMAND`.
    pub render_worker: Option<PathBuf>,
    /// The only company in reach, for a caller whose token fixes it.
    pub tenant: Option<String>,
    /// The one that was chosen in place of its provider's own.
    pub model: Option<String>,
    pub launch: Launch,
}

impl Setup {
    pub fn new(config: Config, data_dir: &Path) -> Result<Self, Error> {
        let location = Location::configured(&config.database, data_dir).map_err(Error::Setup)?;
        Self::at(config, data_dir, location)
    }

    pub(crate) fn at(config: Config, data_dir: &Path, location: Location) -> Result<Self, Error> {
        let roots = Roots::new(&config)?;
        let machine = location.spans_machines().then(|| digest([places::machine().as_str()]));
        let endpoints = Endpoints::resolve(&config, &roots.identity(), &places::variable);
        let data_dir = data_dir.into();
        Ok(Self {
            companies: Companies(Arc::new(RwLock::new(config.companies.clone().into()))),
            launch: Launch::new(config.file.as_deref(), &[]),
            config,
            data_dir,
            location,
            machine,
            endpoints,
            roots,
            sends_for_peers: true,
            has_monitor: false,
            render_worker: None,
            tenant: None,
            model: None,
        })
    }

    /// Takes the companies of `config`, also for every copy of this setup.
    pub fn reload_companies(&self, config: Config) {
        self.roots.hide_tokens(&config);
        *self.companies.0.write() = config.companies.into();
    }

    /// The same with another `model` at the provider of this `name`. A configured price or batch
    /// deployment is that of the configured model, so it goes with that.
    pub fn with_model(mut self, name: Option<&str>, model: &str) -> Self {
        let (providers, name) = (&mut self.config.providers, name.unwrap_or("default"));
        let is_only = providers.len() == 1 && name == "default";
        if let Some((_, provider)) = providers.iter_mut().find(|(it, _)| is_only || *it == name) {
            let before = provider.model.replace(model.into());
            if before.is_some_and(|before| before != model) {
                provider.price = None;
                provider.batch_model = None;
            }
        }
        let env = |variable: &str| match variable {
            "BATCHER_MODEL" if self.config.providers.is_empty() => Some(model.into()),
            _ => places::variable(variable),
        };
        let endpoints = Endpoints::resolve(&self.config, &self.roots.identity(), &env);
        Self { endpoints, model: Some(model.into()), ..self }
    }

    /// Where tasks go that are for `endpoint`.
    pub(crate) fn destination(&self, endpoint: &Endpoint, needs_files: bool) -> Destination {
        Destination {
            provider: endpoint.name.clone(),
            pool: endpoint.pool.clone(),
            route: self.route(endpoint, needs_files),
            model: endpoint.model_key(),
            model_name: endpoint.model.clone(),
            chosen_model: None,
        }
    }

    /// The provider of this `name` as a cheaper one, for a job at `tier`. Whoever may send the job's tasks may send them there.
    pub(crate) fn cheaper(&self, name: &str, tier: Tier) -> Result<Cheaper, Error> {
        let endpoint = self.endpoints.get(Some(name)).map_err(|error| match error {
            Error::Argument { problem, .. } => Error::argument("cheaper", problem),
            other => other,
        })?;
        let route = endpoint.pool.clone();
        let destination = Destination { route, ..self.destination(endpoint, false) };
        Ok(Cheaper { destination, tier: if endpoint.has(tier) { tier } else { Tier::Standard } })
    }

    /// The providers that stand in for `own`, less those that cannot be used.
    pub fn fallbacks<'a>(&'a self, own: &'a Endpoint) -> impl Iterator<Item = &'a Arc<Endpoint>> {
        let named = self.config.fallbacks(&own.name).into_iter();
        named.flat_map(|name| self.endpoints.get(Some(name))).filter(|it| it.pool != own.pool)
    }

    /// Who may send tasks to `endpoint`. On one machine, that is whoever has the same roots.
    /// Among several, files are this machine's alone, and a task that reads none can go from anywhere.
    fn route(&self, endpoint: &Endpoint, needs_files: bool) -> String {
        match &self.machine {
            None => endpoint.route.clone(),
            Some(machine) if needs_files => format!("{}@{machine}", endpoint.route),
            Some(_) => endpoint.pool.clone(),
        }
    }

    /// The provider through which this process can send on `route`: that of this `name`, if it can.
    pub(crate) fn on_route(&self, route: &str, name: &str) -> Option<&Arc<Endpoint>> {
        let (is_here, route) =
            (self.is_here(route), route.split_once('@').map_or(route, |it| it.0));
        let serves = |it: &&Arc<Endpoint>| is_here && (it.route == route || it.pool == route);
        self.endpoints.usable().filter(serves).max_by_key(|endpoint| endpoint.name == name)
    }

    /// False for a route that is bound to another machine.
    pub(crate) fn is_here(&self, route: &str) -> bool {
        route.split_once('@').is_none_or(|(_, machine)| self.machine.as_deref() == Some(machine))
    }

    /// What a caller with `company`'s token may use. A setup that is confined already stays so.
    pub(crate) fn confined_to(self: &Arc<Self>, company: &str) -> Arc<Self> {
        if self.tenant.is_some() {
            return Arc::clone(self);
        }
        let (roots, tenant) = (self.roots.of_company(company), Some(company.into()));
        Arc::new(Self { roots, tenant, ..Self::clone(self) })
    }
}
