//! Users and their access roles.

use axum::{
    Extension,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    auth::users::{AccessRole, User, UserRequest},
    base::{
        error::{ErrorCode, UserError},
        ids::UserName,
        text::counted,
    },
};
use remuda_coordinator::portal_backend::ApiError;

use crate::{
    layout::Page,
    rest::{ApiResult, RestClient},
    session::Visitor,
    ui::{
        components::{card, empty_state, heading, user_link},
        form::{Form, WHOLE_FORM},
        format::or_dash,
        paging::paginate,
        table::{Column, row, table},
    },
};

const PER_PAGE: usize = 50;
const COLUMNS: &[Column] = &[
    Column::text("User"),
    Column::text("Kind").hide_on_phones(),
    Column::number("Uid").hide_on_phones(),
    Column::text("Home").hide_on_phones(),
    Column::text("Access role"),
];

fn edit_form(user: &User) -> Markup {
    let name = &user.identity.name;
    html! {
        form.inline method="post" {
            input type="hidden" name="who" value=(name);
            select name="new-role" aria-label={ "Access role of " (name) } {
                @for role in AccessRole::ALL { option selected[*role == user.role] { (role) } }
            }
            button.small name="do" value="change" aria-label={ "Save the role of " (name) } { "Save" }
            button.small.danger name="do" value="remove" aria-label={ "Remove " (name) }
                data-confirm={ "Remove " (name) "? Their tokens and those that they made for others are revoked, and their jobs held." } { "Remove" }
        }
    }
}

fn user_row(user: &User, is_editable: bool) -> Vec<Markup> {
    let identity = &user.identity;
    let role = if is_editable {
        edit_form(user)
    } else {
        html! { (user.role) }
    };
    let home = identity.home.as_ref().map(|home| home.display());
    let name = html! {
        (user_link(&identity.name))
        @if let Some(loss) = user.lost_access { small { "No access: " (loss.describe(&identity.name)) } }
    };
    row![name, user.kind, identity.uid, or_dash(home.as_ref()), role]
}

fn add_form(form: &Form) -> Markup {
    let roles = [AccessRole::User, AccessRole::Viewer, AccessRole::Operator, AccessRole::Admin];
    html! {
        form.fields method="post" {
            (form.field("name", "Name"))
            (form.field("role", "Access role").choices(None, roles))
            (form.field("uid", "Uid").help("Only if the head has no account of that name."))
            (form.field("service", "A service account, for a program").switch())
            (form.field("same-person", "The same person as a removed user, who keeps their secrets and jobs").switch())
            div.buttons { button.primary name="do" value="add" { "Add" } }
        }
    }
}

pub async fn page(Extension(visitor): Extension<Visitor>) -> ApiResult<Page> {
    let form = &visitor.form;
    let may_change = visitor.may("PUT", "/users/{name}");
    let mut users = visitor.rest.call(routes::list_users()).await?;
    let search = form.text("q").to_lowercase();
    users.retain(|user| user.identity.name.as_str().to_lowercase().contains(&search));
    let (shown, pager) = paginate(&users, PER_PAGE, "/users", &form.only(&["q", "from"]));
    let founder = visitor.portal.backend.founder();
    let rows =
        shown.iter().map(|user| user_row(user, may_change && user.identity.name != *founder));
    let body = html! {
        (heading("Users", html! {}))
        form.filters role="search" action="/users" {
            (form.field("q", "Name").of_type("search"))
            button { "Search" }
        }
        section.card #users {
            @if shown.is_empty() {
                (empty_state("No user matches", html! { a href="/users" { "See them all" } "." }))
            } @else {
                (table(COLUMNS, rows))
                (pager)
            }
        }
        @if may_change { (card("add", "Add a user", html! {}, add_form(form))) }
    };
    Ok(Page::new("Users", body).with_errors_of(form))
}

/// Adds or changes a user, and returns the notice to show.
async fn set_user(rest: &RestClient, name: &UserName, request: &UserRequest) -> ApiResult<String> {
    let set = match rest.call(routes::set_user(name, request)).await {
        Ok(set) => set,
        // The head has no such account. REST's hint names a flag of the CLI, so it is replaced.
        Err(error) if error.code() == ErrorCode::NotFound => {
            let status = error.status();
            let body = error.into_body().hint("give the uid that their files belong to");
            return Err(ApiError::new(status, body));
        }
        Err(error) => return Err(error),
    };
    let advice = if set.is_new { "; make them a token, or let them use a login host" } else { "" };
    Ok(format!("{name} has the access role {}{advice}\n{}", set.user.role, set.notes.join("\n")))
}

/// The name in the field `field`. Unlike with [`Form::parse`], an empty one is an error.
fn required_name(form: &Form, field: &str) -> ApiResult<UserName> {
    Ok(form.text(field).parse()?)
}

async fn add(Visitor { rest, form, .. }: &mut Visitor) -> Option<String> {
    let name = form.check("name", required_name(form, "name"))?;
    // REST would silently change a user who exists.
    let users = form.check(WHOLE_FORM, rest.call(routes::list_users()).await)?;
    if users.iter().any(|user| user.identity.name == name) {
        let error = UserError::new("there is such a user already")
            .hint("use the list above to change their role");
        form.add_error("name", error);
    }
    let request = UserRequest {
        role: form.parse("role"),
        uid: form.number("uid"),
        service: form.is_filled("service"),
        same_person: form.is_filled("same-person"),
        ..UserRequest::default()
    };
    if form.has_errors() {
        return None;
    }
    form.check("uid", set_user(rest, &name, &request).await)
}

async fn change_role(Visitor { rest, form, .. }: &mut Visitor) -> Option<String> {
    let name = form.check(WHOLE_FORM, required_name(form, "who"))?;
    let request = UserRequest { role: form.parse("new-role"), ..UserRequest::default() };
    if form.has_errors() {
        return None;
    }
    form.check(WHOLE_FORM, set_user(rest, &name, &request).await)
}

async fn remove(Visitor { rest, form, .. }: &mut Visitor) -> Option<String> {
    let name = form.check(WHOLE_FORM, required_name(form, "who"))?;
    let result = rest.call(routes::remove_user(&name)).await;
    let removed = form.check(WHOLE_FORM, result)?;
    let tokens = counted(removed.revoked_tokens, "token");
    let jobs = counted(removed.held_jobs.len(), "job");
    let mut notice = format!("{name} is removed, with {tokens} revoked and {jobs} held");
    for id in removed.removed_recovery_keys {
        notice += &format!("; recovery key {id}, which {name} had added, is removed too");
    }
    Some(notice)
}

pub async fn act(Extension(mut visitor): Extension<Visitor>) -> Response {
    // Each action returns the notice to show, or `None` after it has added an error to the form.
    let notice = match visitor.form.text("do") {
        "add" => add(&mut visitor).await,
        "remove" => remove(&mut visitor).await,
        _ => change_role(&mut visitor).await,
    };
    match notice {
        Some(notice) => visitor.redirect("/users", &notice),
        None => page(Extension(visitor)).await.into_response(),
    }
}
