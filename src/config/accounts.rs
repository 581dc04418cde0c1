//! The users and groups that the file names. An account may have been deleted since the file was
//! written, and that must not stop the daemon.

use std::collections::BTreeMap;

use super::file::Node;
use crate::broker::User;

/// Looks up names, and remembers the answers. Each key comes from [`key`].
#[derive(Default)]
pub struct Accounts {
    pub ids: BTreeMap<String, u32>,
    /// Each unknown name's key, a message with its place in the file, and what the daemon does about it.
    pub unknown: Vec<(String, String, &'static str)>,
}

/// `kind` is `user` or `group`.
pub fn key(kind: &str, name: &str) -> String {
    format!("{kind} {name}")
}

impl Accounts {
    /// `effect` says what the daemon does if the host has no such user.
    pub fn user(&mut self, item: Node<'_>, effect: &'static str) -> anyhow::Result<Option<User>> {
        let text = item.text()?;
        let shared =
            [User::ContainerRoot, User::PlainTcp].into_iter().find(|it| it.to_string() == text);
        if let Some(user) = shared.or_else(|| text.parse().ok().map(User::Uid)) {
            return Ok(Some(user));
        }
        let uid = uzers::get_user_by_name(text).map(|user| user.uid());
        self.note(item, ("user", "a name, a uid, container-root or plain-tcp"), uid, effect)?;
        Ok(uid.map(User::Uid))
    }

    pub fn group(&mut self, item: Node<'_>, effect: &'static str) -> anyhow::Result<Option<u32>> {
        let text = item.text()?;
        if let Ok(gid) = text.parse() {
            return Ok(Some(gid));
        }
        let gid = uzers::get_group_by_name(text).map(|group| group.gid());
        self.note(item, ("group", "a name or a gid"), gid, effect).map(|()| gid)
    }

    fn note(
        &mut self,
        item: Node<'_>,
        (kind, expected): (&str, &str),
        id: Option<u32>,
        effect: &'static str,
    ) -> anyhow::Result<()> {
        let name = item.text()?;
        match id {
            Some(id) => drop(self.ids.insert(key(kind, name), id)),
            None => {
                let problem = item
                    .error(format_args!("this host has no {kind} {name:?}; expected {expected}."));
                self.unknown.push((key(kind, name), problem.to_string(), effect));
            }
        }
        Ok(())
    }

    /// A message for each unknown name.
    pub fn warnings(&self) -> Vec<String> {
        self.unknown.iter().map(|(_, problem, effect)| format!("{problem} {effect}")).collect()
    }
}
