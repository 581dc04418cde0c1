//! The operator's rules: who has which rights on which chips, and how much they may hold.
//!
//! A rule may name an account that the host does not know, because it was deleted or renamed, or
//! because a name service is down. Its processes must not escape the rule, and a new account with its
//! id must not inherit the rule. So such a caller gets only what it would get both with that rule and
//! without it.

use std::time::Duration;

use super::identity::{Subject, User};
use crate::names::{Id, NAMES};
use crate::quota::{PerResource, Resource};

/// A process may have 65,536 groups, and all callers share the thread that looks them up.
const MOST_GROUPS_LOOKED_UP: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Use,
    Launch,
    Admin,
}

impl Right {
    pub const ALL: [Self; 3] = [Self::Use, Self::Launch, Self::Admin];

    pub fn name(self) -> &'static str {
        match self {
            Self::Use => "use",
            Self::Launch => "launch",
            Self::Admin => "admin",
        }
    }
}

/// A set of chips, with one bit for each physical id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chips(pub u64);

impl Chips {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);

    /// The driver numbers chips below 64.
    pub fn one(id: u32) -> Option<Self> {
        1_u64.checked_shl(id).map(Self)
    }

    pub fn contains(self, id: u32) -> bool {
        Self::one(id).map_or(self == Self::ALL, |one| self.0 & one.0 != 0)
    }
}

impl std::fmt::Display for Chips {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_list().entries((0..u64::BITS).filter(|&id| self.contains(id))).finish()
    }
}

#[derive(Default)]
pub struct Policy {
    pub rights: Vec<Rule<Allowed>>,
    pub quotas: Vec<Rule<PerResource<Option<u64>>>>,
}

pub struct Rule<T> {
    pub selector: Selector,
    pub gives: T,
}

#[derive(Default)]
pub struct Selector {
    pub users: Vec<User>,
    pub gids: Vec<u32>,
    /// The names that the host did not know when the file was read.
    pub unknown_users: Vec<Unknown>,
    pub unknown_groups: Vec<Unknown>,
    /// Whether the rule also applies to callers that no other rule names.
    pub others: bool,
}

pub struct Unknown {
    pub name: String,
    /// The id that the name had when the host last knew it.
    pub last_id: Option<u32>,
}

pub struct Allowed {
    pub rights: Vec<Right>,
    pub chips: Chips,
}

/// Learns the names that [`Policy::ids_to_look_up`] has asked for.
pub async fn look_up_for_rules(ids: &[Id]) {
    NAMES.refresh(ids, Duration::from_secs(2)).await;
}

/// Whether the id has belonged to one of these names, or does now that a name service is back.
fn may_be_among(unknown: &[Unknown], id: Id) -> bool {
    let (Id::User(number) | Id::Group(number)) = id;
    let is_named =
        |it: &Unknown| NAMES.known(id).is_some_and(|name| it.name.eq_ignore_ascii_case(&name));
    unknown.iter().any(|it| it.last_id.map_or_else(|| is_named(it), |last| last == number))
}

/// A caller, and one guess at which unknown account is the caller's.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    subject: &'a Subject,
    user_of: Option<&'a Selector>,
    member_of: Option<&'a Selector>,
}

impl<'a> Candidate<'a> {
    /// More rules of one kind only give more, so the least that a caller could get is among these.
    fn all<T>(subject: &'a Subject, rules: &'a [Rule<T>]) -> Vec<Self> {
        let plain = Self { subject, user_of: None, member_of: None };
        let mut all = vec![plain];
        for Rule { selector, .. } in rules {
            if let User::Uid(uid) = subject.user
                && may_be_among(&selector.unknown_users, Id::User(uid))
            {
                all.push(Self { user_of: Some(selector), ..plain });
            }
            if subject
                .gids
                .iter()
                .any(|&gid| may_be_among(&selector.unknown_groups, Id::Group(gid)))
            {
                all.push(Self { member_of: Some(selector), ..plain });
            }
        }
        all
    }

    fn is_user_of(self, selector: &Selector) -> bool {
        selector.users.contains(&self.subject.user)
            || self.user_of.is_some_and(|it| std::ptr::eq(it, selector))
    }

    fn is_member_of(self, selector: &Selector) -> bool {
        selector.gids.iter().any(|&gid| self.subject.is_in_group(gid))
            || self.member_of.is_some_and(|it| std::ptr::eq(it, selector))
    }
}

impl Policy {
    /// The ids whose names show whether the caller is an account that the host has never known.
    pub fn ids_to_look_up(&self, subject: &Subject) -> Vec<Id> {
        let rights = self.rights.iter().map(|rule| &rule.selector);
        let selectors = || rights.clone().chain(self.quotas.iter().map(|rule| &rule.selector));
        let (mut ids, lacks_id) = (Vec::new(), |it: &Unknown| it.last_id.is_none());
        if selectors().any(|it| it.unknown_users.iter().any(lacks_id)) {
            ids.extend(subject.user.uid().map(Id::User));
        }
        if selectors().any(|it| it.unknown_groups.iter().any(lacks_id)) {
            ids.extend(subject.gids.iter().take(MOST_GROUPS_LOOKED_UP).copied().map(Id::Group));
        }
        ids
    }

    /// Returns the chips on which `subject` has each [`Right`].
    pub(super) fn rights_of(&self, subject: &Subject) -> [Chips; 3] {
        if subject.runs_the_daemon() {
            return [Chips::ALL; 3];
        }
        let each = Candidate::all(subject, &self.rights).into_iter().map(|it| self.rights_as(it));
        each.fold([Chips::ALL; 3], |least, rights| {
            std::array::from_fn(|right| Chips(least[right].0 & rights[right].0))
        })
    }

    fn rights_as(&self, candidate: Candidate<'_>) -> [Chips; 3] {
        let subject = candidate.subject;
        let names = |it: &Selector| candidate.is_user_of(it) || candidate.is_member_of(it);
        let mut rules: Vec<_> = self.rights.iter().filter(|rule| names(&rule.selector)).collect();
        if rules.is_empty() {
            rules = self.rights.iter().filter(|rule| rule.selector.others).collect();
        }
        if rules.is_empty() {
            let launch = if subject.user == User::PlainTcp { Chips::ALL } else { Chips::NONE };
            return [Chips::ALL, launch, Chips::NONE];
        }
        let may_be_admin =
            subject.in_daemon_namespaces || matches!(subject.user, User::Certificate(_));
        Right::ALL.map(|right| {
            let gives = |rule: &&&Rule<Allowed>| match right {
                Right::Use => !rule.gives.rights.is_empty(),
                Right::Admin if !may_be_admin => false,
                _ => rule.gives.rights.contains(&right),
            };
            Chips(rules.iter().filter(gives).fold(0, |chips, rule| chips | rule.gives.chips.0))
        })
    }

    pub(super) fn limit_of(&self, subject: &Subject, resource: Resource) -> u64 {
        let candidates = Candidate::all(subject, &self.quotas).into_iter();
        candidates.fold(u64::MAX, |least, it| least.min(self.limit_as(it, resource)))
    }

    /// A user's own rules come first, then the rules of the user's groups, and then the rules for
    /// others. If several rules of one kind apply, the largest limit counts.
    fn limit_as(&self, candidate: Candidate<'_>, resource: Resource) -> u64 {
        let largest = |applies: &dyn Fn(&Selector) -> bool| {
            let rules = self.quotas.iter().filter(|rule| applies(&rule.selector));
            rules.filter_map(|rule| rule.gives[resource as usize]).max()
        };
        largest(&|selector| candidate.is_user_of(selector))
            .or_else(|| largest(&|selector| candidate.is_member_of(selector)))
            .or_else(|| largest(&|selector| selector.others))
            .unwrap_or_else(|| resource.default_limit())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subject(user: User, gids: &[u32], in_daemon_namespaces: bool) -> Subject {
        Subject { user, gids: gids.into(), in_daemon_namespaces }
    }

    fn selector(users: &[User], gids: &[u32]) -> Selector {
        Selector {
            users: users.into(),
            gids: gids.into(),
            others: users.is_empty() && gids.is_empty(),
            ..Selector::default()
        }
    }

    #[test]
    fn the_rules_that_name_a_caller_add_up_and_hide_those_for_others() {
        let rule = |selector, right, chips| Rule {
            selector,
            gives: Allowed { rights: vec![right], chips: Chips(chips) },
        };
        let rights = vec![
            rule(selector(&[User::Uid(60_001)], &[]), Right::Launch, 0b001),
            rule(selector(&[], &[0, 7]), Right::Admin, 0b010),
            rule(selector(&[], &[]), Right::Admin, 0b100),
        ];
        let policy = Policy { rights, quotas: vec![] };
        let of = |user, gids, in_daemon_namespaces| {
            policy.rights_of(&subject(user, gids, in_daemon_namespaces)).map(|chips| chips.0)
        };
        assert_eq!(of(User::Uid(60_001), &[7], true), [0b011, 0b001, 0b010]);
        assert_eq!(of(User::Uid(60_001), &[7], false), [0b011, 0b001, 0]);
        assert_eq!(of(User::Uid(60_002), &[8], true), [0b100, 0, 0b100]);
        assert_eq!(of(User::ContainerRoot, &[0], false), [0b100, 0, 0]);
        assert_eq!(of(User::PlainTcp, &[], false), [0b100, 0, 0]);
        assert_eq!(of(User::Uid(0), &[0], true), [u64::MAX; 3]);
    }

    #[test]
    fn each_limit_comes_from_the_closest_rule_that_states_it() {
        let rule = |selector, limits: &[(Resource, u64)]| {
            let mut gives = PerResource::default();
            limits.iter().for_each(|&(resource, limit)| gives[resource as usize] = Some(limit));
            Rule { selector, gives }
        };
        let (handles, streams, waits) = (Resource::Handles, Resource::Streams, Resource::Waits);
        let quotas = vec![
            rule(selector(&[], &[]), &[(handles, 90), (streams, 91), (waits, 92)]),
            rule(selector(&[], &[7]), &[(handles, 70), (streams, 71)]),
            rule(selector(&[], &[8]), &[(streams, 81)]),
            rule(selector(&[User::Uid(5)], &[]), &[(handles, 1)]),
        ];
        let (policy, five) =
            (Policy { rights: vec![], quotas }, subject(User::Uid(5), &[7, 8], true));
        let limits = [handles, streams, waits, Resource::Sets].map(|it| policy.limit_of(&five, it));
        assert_eq!(limits, [1, 81, 92, u64::MAX]);
    }
}
