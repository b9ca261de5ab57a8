//! Users and their access roles.

use axum::{
    Extension,
    http::Method,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use remuda_common::{
    auth::users::{AccessRole, User, UserRemoved, UserRequest, UserSet},
    base::{error::UserError, ids::UserName, text::counted},
};

use crate::portal::{
    Answer, Page, Visit, Visitor,
    form::{Form, WHOLE},
    parts::{self, card, row},
};

const PER_PAGE: usize = 50;

fn line(User { identity, role, kind }: &User, may_change: bool) -> Vec<Markup> {
    let name = &identity.name;
    let change = html! {
        @if may_change {
            form.inline method="post" {
                input type="hidden" name="who" value=(name);
                select name="new-role" aria-label={ "Access role of " (name) } {
                    @for own in AccessRole::ALL { option selected[own == role] { (own) } }
                }
                button.small name="do" value="change" aria-label={ "Save the role of " (name) } { "Save" }
                button.small.danger name="do" value="remove" aria-label={ "Remove " (name) }
                    data-confirm={ "Remove " (name) "? Their tokens are revoked, and their jobs held." } { "Remove" }
            }
        } @else { (role) }
    };
    let link = html! { a href=(parts::link("/jobs", &[("who", "all"), ("user", name.as_str())])) { (name) } };
    row![
        link,
        kind,
        identity.uid,
        parts::or_dash(identity.home.as_ref().map(|it| it.display())),
        change
    ]
}

fn new_user(form: &Form) -> Markup {
    let roles = [AccessRole::User, AccessRole::Viewer, AccessRole::Operator, AccessRole::Admin];
    html! {
        form.fields method="post" {
            (form.field("name", "Name"))
            (form.field("role", "Access role").choices(None, roles))
            (form.field("uid", "Uid").help("Only if the head has no account of that name."))
            (form.field("service", "A service account, for a program").switch())
            div.buttons { button.primary name="do" value="add" { "Add" } }
        }
    }
}

pub async fn page(Extension(visitor): Visit) -> Answer {
    let form = &visitor.form;
    let may_change = visitor.may("PUT", "/users/{name}");
    let mut users: Vec<User> = visitor.api.get("users").await?;
    let words = form.text("q").to_lowercase();
    users.retain(|user| user.identity.name.as_str().to_lowercase().contains(&words));
    let (shown, pager) = parts::page_of(&users, PER_PAGE, "/users", &form.only(&["q", "from"]));
    let founder = &visitor.portal.services.founder.name;
    let rows = shown.iter().map(|user| line(user, may_change && user.identity.name != *founder));
    let body = html! {
        (parts::heading("Users", html! {}))
        form.filters role="search" action="/users" { (form.field("q", "Name").of_type("search")) button { "Search" } }
        section.card #users {
            @if shown.is_empty() { (parts::empty("No user matches", html! { a href="/users" { "See them all" } "." })) }
            @else { (parts::table(&["User", "Kind?", "#Uid?", "Home?", "Access role"], rows)) (pager) }
        }
        @if may_change { (card("add", "Add a user", html! {}, new_user(form))) }
    };
    Ok(Page::new("Users", body).with(form))
}

async fn change(Visitor { api, form, .. }: &mut Visitor) -> Option<String> {
    let is_new = form.text("do") == "add";
    let (key, place) = if is_new { ("name", "name") } else { ("who", WHOLE) };
    let name = form.text(key).parse::<UserName>().map_err(Into::into);
    let name = form.check(place, name)?;
    let path = format!("users/{name}");
    if form.text("do") == "remove" {
        let removed: UserRemoved = form.check(WHOLE, api.call(Method::DELETE, &path, &()).await)?;
        let tokens = counted(removed.revoked_tokens, "token");
        let jobs = counted(removed.held_jobs.len(), "job");
        return Some(format!("{name} is removed, with {tokens} revoked and {jobs} held"));
    }
    if is_new
        && form
            .check(WHOLE, api.get::<Vec<User>>("users").await)?
            .iter()
            .any(|it| it.identity.name == name)
    {
        form.refuse(
            "name",
            UserError::new("there is such a user already")
                .hint("use the list above to change their role"),
        );
    }
    let request = UserRequest {
        role: form.read(if is_new { "role" } else { "new-role" }),
        uid: form.number("uid"),
        service: form.stated("service").is_some(),
        ..UserRequest::default()
    };
    form.if_sound()?;
    let set = api.call(Method::PUT, &path, &request).await.map_err(|mut error| {
        error.1.hint = error.1.hint.map(|hint| hint.replace(", with --uid", ""));
        error
    });
    let set: UserSet = form.check(if is_new { "uid" } else { WHOLE }, set)?;
    let next = if set.is_new { "; make them a token, or let them use a login host" } else { "" };
    Some(format!("{name} has the access role {}{next}\n{}", set.user.role, set.notes.join("\n")))
}

pub async fn act(Extension(mut visitor): Visit) -> Response {
    match change(&mut visitor).await {
        Some(notice) => visitor.done("/users", &notice),
        None => page(Extension(visitor)).await.into_response(),
    }
}
