//! The `tremula` command. Each subcommand returns its report as text, for this file to print.

mod bench;
mod cache;
mod compile;
mod destinations;
mod inputs;
mod inspect;
mod profile;
mod run;
mod settings;
mod train;

use std::ffi::OsString;
use std::io::{self, ErrorKind};

use clap::{Parser, Subcommand};
use tremula_base::{Error, Result};

use crate::panics::{catch_panic, silence_panics};
use crate::terminal::{log_warnings_to_stderr, print_to_stderr, write_lines};

const FAILURE: u8 = 1;
const MISUSE: u8 = 2;
/// What a shell reports for a process that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

/// What a subcommand that did not fail leaves to do.
struct Outcome {
    report: String,
    status: u8,
}

impl From<String> for Outcome {
    fn from(report: String) -> Self {
        Self { report, status: 0 }
    }
}

/// Compiles ONNX models and runs or trains them on the CPU.
#[derive(Parser)]
#[command(name = "tremula", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a model on tensors from files
    Run(run::Run),
    /// Train a model on tensors from files
    Train(Box<train::Train>),
    /// Compile a model into the cache
    Compile(compile::Compile),
    /// Time a model, or measure the machine's peak
    Bench(bench::Bench),
    /// Show where a model's time and memory go, and whether it would fit an IPU
    Profile(Box<profile::Profile>),
    /// Describe a model, its optimised graph or its plan
    Inspect(inspect::Inspect),
    /// List or remove cache entries
    Cache(cache::Manage),
}

/// Runs the command on `arguments`, which leave out its name, and returns its exit status.
pub fn run_command(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    silence_panics();
    tremula_mpi::leave_at_exit();
    log_warnings_to_stderr();
    let outcome = match Arguments::try_parse_from(["tremula".into()].into_iter().chain(arguments)) {
        Ok(Arguments { command }) => catch_panic(|| command.execute()),
        Err(help) if !help.use_stderr() => Ok(help.to_string().into()),
        Err(misuse) => {
            print_to_stderr(&misuse.to_string());
            return MISUSE;
        }
    };
    let printed = outcome.and_then(|Outcome { report, status }| print(&report).map(|()| status));
    printed.unwrap_or_else(|error| {
        print_to_stderr(&format!("error: {error}"));
        FAILURE
    })
}

impl Command {
    fn execute(self) -> Result<Outcome> {
        let report = match self {
            Self::Train(command) => return command.execute(),
            Self::Profile(command) => return command.execute(),
            Self::Run(command) => command.execute(),
            Self::Compile(command) => command.execute(),
            Self::Bench(command) => command.execute(),
            Self::Inspect(command) => command.execute(),
            Self::Cache(command) => command.execute(),
        };
        report.map(Outcome::from)
    }
}

fn print(report: &str) -> Result<()> {
    match write_lines(io::stdout().lock(), report) {
        // A reader such as `head` has all that it wants.
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.map_err(|cause| Error::io("write to standard output", cause)),
    }
}

/// A count with its noun, such as `1 plan` or `3 plans`.
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
