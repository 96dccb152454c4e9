//! The flags that make a server part of a cluster, and `warren import` without a file.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use warren_cluster::{Credentials, Link, MemberConfig};
use warren_control::{DataDir, ReplicaConfig, Role, host_name};

use super::config::Config;
use crate::output::note;
use crate::progress::Progress;

const CONTROL_PORT: u16 = 7421;
const NODE_PORT: u16 = 7422;

#[derive(Clone, Copy, clap::ValueEnum)]
enum ClusterRole {
    /// Serves the API, and runs no VM. Needs no root
    Control,
    /// Runs VMs for control
    Node,
}

/// What only control may know.
#[derive(clap::Args)]
struct Database {
    /// Control: PostgreSQL, as postgres://USER:PASSWORD@HOST/NAME
    #[arg(long, env = "WARREN_DATABASE_URL", value_name = "URL", hide_env_values = true)]
    database_url: Option<String>,
    /// Control: the secret that encrypts the installation's keys there. Nothing opens without it
    #[arg(long, env = "WARREN_CLUSTER_KEY", value_name = "SECRET", hide_env_values = true)]
    cluster_key: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
#[group(id = "cluster")]
pub(super) struct Options {
    /// Be one part of a cluster [default: both parts, on this machine alone]
    #[arg(long, env = "WARREN_ROLE")]
    role: Option<ClusterRole>,
    /// The secret by which control and nodes know each other
    #[arg(long, env = "WARREN_JOIN_TOKEN", value_name = "SECRET", hide_env_values = true)]
    join_token: Option<String>,
    /// Where control listens for nodes, or a node for control [default: 0.0.0.0:7421, or :7422]
    #[arg(long, env = "WARREN_CLUSTER_LISTEN", value_name = "ADDR")]
    cluster_listen: Option<String>,
    #[command(flatten)]
    database: Database,
    /// Control: where checkpoints go, as s3://BUCKET/PREFIX. All take credentials from AWS_*
    #[arg(long, env = "WARREN_OBJECT_STORE", value_name = "URL")]
    object_store: Option<String>,
    /// Node: a folder for volumes, on a file system that all nodes share
    #[arg(long, env = "WARREN_VOLUMES_DIR", value_name = "DIR", requires = "role")]
    volumes_dir: Option<std::path::PathBuf>,
    /// Control: the cluster key that is being replaced
    #[arg(
        long,
        env = "WARREN_PREVIOUS_CLUSTER_KEY",
        value_name = "SECRET",
        hide_env_values = true
    )]
    previous_cluster_key: Option<String>,
    /// Control: the admin key, in place of the one that the cluster has
    #[arg(long, env = "WARREN_ADMIN_KEY", value_name = "KEY", hide_env_values = true)]
    admin_key: Option<String>,
    /// Control: how long a silent node is waited for, before its sandboxes go elsewhere
    #[arg(long, env = "WARREN_LEASE_S", value_name = "SECONDS", default_value_t = 30)]
    #[arg(value_parser = clap::value_parser!(u64).range(3..=3600))]
    lease_s: u64,
    /// Control: how long objects stay after nothing needs them, for the sake of database backups
    #[arg(long, env = "WARREN_OBJECT_RETENTION_S", value_name = "SECONDS", default_value_t = 3600)]
    object_retention_s: u32,
    /// Node: the cluster listener of any control replicas
    #[arg(long, env = "WARREN_JOIN", value_name = "HOST:PORT", value_delimiter = ',', value_parser = host_and_port)]
    join: Vec<String>,
    /// Node: its name in the cluster [default: the host's name]
    #[arg(long, env = "WARREN_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
    /// Node: where control reaches it [default: the address from which it calls control]
    #[arg(long, env = "WARREN_ADVERTISE", value_name = "HOST:PORT", value_parser = host_and_port)]
    advertise: Option<String>,
    /// Node: the most to keep of replicated checkpoints that are not in use [default: a quarter of
    /// its disk]
    #[arg(long, env = "WARREN_CACHE_MIB", value_name = "MIB")]
    cache_mib: Option<u64>,
}

fn host_and_port(text: &str) -> Result<String> {
    match text.trim().rsplit_once(':') {
        Some((host, port))
            if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() =>
        {
            Ok(text.trim().to_owned())
        }
        _ => bail!("write it like control.example.com:{CONTROL_PORT}"),
    }
}

fn required(value: &Option<String>, flag: &str) -> Result<String> {
    value.clone().with_context(|| format!("--{flag} is needed"))
}

impl Options {
    /// Refuses flags that would be ignored, since one of them may be a secret that a node must not
    /// have, or a sign that `--role` was forgotten.
    pub(super) fn role(&self) -> Result<Role> {
        let role = match self.role {
            None => Role::Alone,
            Some(ClusterRole::Control) => Role::Control,
            Some(ClusterRole::Node) => Role::Node,
        };
        let flags: [(_, _, &[Role]); 11] = [
            ("database-url", self.database.database_url.is_some(), &[Role::Control]),
            ("cluster-key", self.database.cluster_key.is_some(), &[Role::Control]),
            ("previous-cluster-key", self.previous_cluster_key.is_some(), &[Role::Control]),
            ("object-store", self.object_store.is_some(), &[Role::Control]),
            ("admin-key", self.admin_key.is_some(), &[Role::Control]),
            ("join", !self.join.is_empty(), &[Role::Node]),
            ("node-name", self.node_name.is_some(), &[Role::Node]),
            ("advertise", self.advertise.is_some(), &[Role::Node]),
            ("cache-mib", self.cache_mib.is_some(), &[Role::Node]),
            ("join-token", self.join_token.is_some(), &[Role::Control, Role::Node]),
            ("cluster-listen", self.cluster_listen.is_some(), &[Role::Control, Role::Node]),
        ];
        match flags.iter().find(|(_, given, roles)| *given && !roles.contains(&role)) {
            None => Ok(role),
            Some((flag, _, [Role::Control])) => bail!("--{flag} is only for `--role control`"),
            Some((flag, _, [Role::Node])) => bail!("--{flag} is only for `--role node`"),
            Some((flag, ..)) => bail!("--{flag} is only for a cluster; add --role"),
        }
    }

    pub(super) fn listen_address(&self) -> String {
        let port =
            if matches!(self.role, Some(ClusterRole::Node)) { NODE_PORT } else { CONTROL_PORT };
        self.cluster_listen.clone().unwrap_or_else(|| format!("0.0.0.0:{port}"))
    }

    pub(super) fn replica(&self, config: Config) -> Result<ReplicaConfig> {
        Ok(ReplicaConfig {
            database_url: required(&self.database.database_url, "database-url")?,
            object_store: required(&self.object_store, "object-store")?,
            cluster_key: required(&self.database.cluster_key, "cluster-key")?,
            link: Link::new(&required(&self.join_token, "join-token")?)?,
            previous_cluster_key: self.previous_cluster_key.clone(),
            admin_key: self.admin_key.clone(),
            lease: Duration::from_secs(self.lease_s),
            object_retention: Duration::from_secs(self.object_retention_s.into()),
            data_dir: config.data_dir,
            allow_internal: config.allow_internal,
        })
    }

    /// The caller must hold the data directory's lock.
    pub(super) fn member(&self, config: Config) -> Result<MemberConfig> {
        required(&self.join.first().cloned(), "join")?;
        let link = Link::new(&required(&self.join_token, "join-token")?)?;
        config.data_dir.adopt(Role::Node)?;
        let node = self.node_name.clone().unwrap_or_else(host_name);
        let unusable =
            |folder: &std::path::Path| format!("cannot use {} for volumes", folder.display());
        let volumes =
            self.volumes_dir.as_ref().map(|it| it.canonicalize().with_context(|| unusable(it)));
        Ok(MemberConfig {
            host: warren_node::HostConfig { volumes: volumes.transpose()?, ..config.host() },
            control: self.join.clone(),
            link,
            credentials: Credentials { node, pass: config.data_dir.node_pass()? },
            advertise: self.advertise.clone(),
            allow_internal: config.allow_internal,
            memory_capacity_mib: config.memory_capacity_mib,
            cache_mib: self.cache_mib,
        })
    }
}

#[derive(clap::Args)]
pub(crate) struct JoinCluster {
    #[command(flatten)]
    database: Database,
    /// What this machine will be called as a node [default: the host's name]
    #[arg(long, env = "WARREN_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
}

impl JoinCluster {
    pub(crate) async fn run(self, data_dir: &DataDir) -> Result<()> {
        let url = self.database.database_url.context(
            "name a file that `warren export` wrote or, to begin a cluster, give --database-url",
        )?;
        let key = required(&self.database.cluster_key, "cluster-key")?;
        let node = self.node_name.unwrap_or_else(host_name);
        let importing = warren_control::import(data_dir, &url, &key, &node);
        Progress::during("Importing", importing).await.context("the import failed")?;
        note(format_args!("imported; start control, and then this machine as the node {node}"));
        Ok(())
    }
}
