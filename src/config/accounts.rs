//! The users and groups that the file names. An account may have been deleted since the file was
//! written, and that must not stop the daemon.

use super::file::Node;
use crate::broker::User;

/// Looks up names, and remembers those that the host does not know.
#[derive(Default)]
pub struct Accounts {
    /// A message for each unknown name, with its place in the file.
    pub unknown: Vec<String>,
}

impl Accounts {
    /// `effect` says what the daemon does if the host has no such user.
    pub fn user(&mut self, item: Node<'_>, effect: &str) -> anyhow::Result<Option<User>> {
        let text = item.text()?;
        let shared =
            [User::ContainerRoot, User::PlainTcp].into_iter().find(|it| it.to_string() == text);
        let uid = || text.parse().ok().or_else(|| Some(uzers::get_user_by_name(text)?.uid()));
        let user = shared.or_else(|| uid().map(User::Uid));
        if user.is_none() {
            let expected = "a name, a uid, container-root or plain-tcp";
            self.note(item, format!("no user {text:?}; expected {expected}. {effect}"));
        }
        Ok(user)
    }

    pub fn group(&mut self, item: Node<'_>, effect: &str) -> anyhow::Result<Option<u32>> {
        let text = item.text()?;
        let gid = text.parse().ok().or_else(|| Some(uzers::get_group_by_name(text)?.gid()));
        if gid.is_none() {
            self.note(item, format!("no group {text:?}; expected a name or a gid. {effect}"));
        }
        Ok(gid)
    }

    fn note(&mut self, item: Node<'_>, problem: String) {
        self.unknown.push(item.error(format_args!("this host has {problem}")).to_string());
    }
}
