//! What callers hold. It is the same for a manager in this process and for a server's client.

mod lease;
mod manager;
mod store;

pub use lease::{Lease, Load};
pub use manager::Manager;
pub use store::Store;
