//! How much of each thing is measured.

use clap::value_parser;

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Counts {
    /// Of each row. `fork` takes a quarter as many, and `exec` and the list in `stored` five times as many
    #[arg(long, default_value = "12", value_parser = value_parser!(u32).range(1..=10_000))]
    pub samples: u32,
    /// The steps that `steps` replays
    #[arg(long, default_value = "100", value_parser = value_parser!(u32).range(1..=400))]
    pub steps: u32,
    /// The copies that `fork` makes
    #[arg(long, default_value = "20", value_parser = value_parser!(u32).range(1..=100))]
    pub forks: u32,
    /// The generation that `generations` compares with the second
    #[arg(long, default_value = "100", value_parser = value_parser!(u32).range(2..=500))]
    pub generations: u32,
    /// The sandboxes that run at once in `memory` and `soak`
    #[arg(long, default_value = "100", value_parser = value_parser!(u32).range(1..=10_000))]
    pub sandboxes: u32,
    /// The paused sandboxes that `stored` compares with 100
    #[arg(long, default_value = "10000", value_parser = value_parser!(u32).range(100..=100_000))]
    pub stored: u32,
    /// The create, exec and delete cycles of `soak`
    #[arg(long, default_value = "2000", value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub cycles: u32,
    /// The clients that share those cycles
    #[arg(long, default_value = "16", value_parser = value_parser!(u32).range(1..=1000))]
    pub clients: u32,
}
