//! The derive macro for `Tree`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Error, Field, Member, Result, parse_macro_input, parse_quote};

/// Implements `Tree` for a struct whose fields are trees, or are marked `#[tree(skip)]`.
/// The leaves of a field marked `#[tree(keep_dtype)]` keep their dtype in a step of another.
#[proc_macro_derive(Tree, attributes(tree))]
pub fn derive_tree(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand(parse_macro_input!(input)).unwrap_or_else(Error::into_compile_error).into()
}

fn expand(mut input: DeriveInput) -> Result<TokenStream> {
    let Data::Struct(data) = &input.data else {
        return Err(Error::new_spanned(&input.ident, "`Tree` can only be derived for a struct"));
    };
    let (mut members, mut paths, mut differences) = (Vec::new(), Vec::new(), Vec::new());
    let mut kept_dtypes = Vec::new();
    let bounds = &mut input.generics.make_where_clause().predicates;
    bounds.push(parse_quote!(Self: ::core::clone::Clone));
    let generic = input.generics.type_params().next().is_some();
    for (member, field) in data.fields.members().zip(&data.fields) {
        let name = match &member {
            Member::Named(name) => name.unraw().to_string(),
            Member::Unnamed(position) => position.index.to_string(),
        };
        let (mark, ty, path) =
            (mark(field)?, &field.ty, quote!(::oarlock::join_path(prefix, #name)));
        let skipped = mark == Some(Mark::Skip);
        if generic {
            let bound =
                if skipped { quote!(::core::cmp::PartialEq) } else { quote!(::oarlock::Tree) };
            input.generics.make_where_clause().predicates.push(parse_quote!(#ty: #bound));
        }
        if skipped {
            differences.push(quote!((self.#member != other.#member).then(|| #path)));
            continue;
        }
        differences
            .push(quote!(::oarlock::Tree::difference(&self.#member, &other.#member, &#path)));
        kept_dtypes.push(if mark == Some(Mark::KeepDtype) {
            quote!(::oarlock::Tree::visit(&self.#member, &#path, &mut |path, _| visitor(path)))
        } else {
            quote!(::oarlock::Tree::visit_kept_dtypes(&self.#member, &#path, visitor))
        });
        paths.push(path);
        members.push(member);
    }
    let name = &input.ident;
    let (parameters, arguments, bounds) = input.generics.split_for_impl();
    Ok(quote! {
        impl #parameters ::oarlock::Tree for #name #arguments #bounds {
            fn visit<'leaf>(
                &'leaf self,
                prefix: &str,
                visitor: &mut dyn FnMut(&str, &'leaf ::oarlock::Tensor),
            ) {
                #(::oarlock::Tree::visit(&self.#members, &#paths, visitor);)*
            }

            fn visit_host_values(
                &mut self,
                prefix: &str,
                visitor: &mut dyn FnMut(&str, &mut dyn ::oarlock::HostValue),
            ) {
                #(::oarlock::Tree::visit_host_values(&mut self.#members, &#paths, visitor);)*
            }

            fn visit_kept_dtypes(&self, prefix: &str, visitor: &mut dyn FnMut(&str)) {
                #(#kept_dtypes;)*
            }

            fn difference(&self, other: &Self, prefix: &str) -> ::core::option::Option<::std::string::String> {
                ::core::option::Option::None #(.or_else(|| #differences))*
            }

            fn visit_mut<'leaf>(
                &'leaf mut self,
                prefix: &str,
                visitor: &mut dyn FnMut(&str, &'leaf mut ::oarlock::Tensor),
            ) {
                #(::oarlock::Tree::visit_mut(&mut self.#members, &#paths, visitor);)*
            }
        }
    })
}

/// What a field's `#[tree(..)]` says.
#[derive(PartialEq)]
enum Mark {
    Skip,
    KeepDtype,
}

fn mark(field: &Field) -> Result<Option<Mark>> {
    let mut mark = None;
    for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("tree")) {
        attribute.parse_nested_meta(|option| {
            let own = match &option.path {
                it if it.is_ident("skip") && mark != Some(Mark::KeepDtype) => Mark::Skip,
                it if it.is_ident("keep_dtype") && mark != Some(Mark::Skip) => Mark::KeepDtype,
                _ => return Err(option.error("a field takes either `skip` or `keep_dtype`")),
            };
            mark = Some(own);
            Ok(())
        })?;
    }
    Ok(mark)
}
