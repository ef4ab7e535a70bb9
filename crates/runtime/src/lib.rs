//! Plans, and what runs them: arenas, threads, the host's streams and collectives.
//!
//! Nothing here knows a graph or a pass. This crate is internal and has no stable interface.
//! Depend on `tremula`.

mod code;
mod collective;
mod executable;
mod fold;
mod host;
mod network;
mod plan;
mod pool;
mod prefetch;
mod run;
mod runtime;
mod site;
mod teams;
mod timing;

pub use code::{Code, CodeStep};
pub use executable::Executable;
pub use host::{Host, HostArrays, Port};
pub use network::Network;
pub use plan::{
    Action, Argument, Operand, Parameter, Part, Pipeline, Place, Plan, RemoteBuffer, Role, Segment,
    Stage, Step, Stream, Temporary,
};
pub use pool::Pool;
pub use prefetch::Prefetch;
pub use runtime::{Bindings, Runtime};
pub use site::Site;
pub use timing::{MAX_SPANS, Span, Tally, Timing, Work};
