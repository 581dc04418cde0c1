//! Who a caller is, and what the operator's rules and an owner's grants allow that caller to do.

pub mod audit;
mod grants;
mod identity;
mod peer;
mod policy;
mod process;
mod rights;
mod stored;

pub use grants::{Grantee, Grants};
pub use identity::{Credentials, Identity, Subject, User};
pub use peer::{Accounts, Peer};
pub use policy::{Allowed, Chips, Policy, Right, Rule, Selector, Unknown, look_up_for_rules};
pub use process::{Process, ProcessKey};
