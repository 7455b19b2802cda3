#!/bin/sh
# Copy a snapshot beside the one that is being read, then switch to it in one step:
#     publish.sh SNAPSHOT DIR        and readers use --store DIR/current
# Run it on the readers' machine. SNAPSHOT is whatever rsync takes, such as maker:outgoing.
set -eu
snapshot=$1
mkdir -p "$2"
folder=$(cd "$2" && pwd)
exec 9>"$folder/.publishing"
flock 9

new=$(mktemp -d "$folder/.published.XXXXXX")
trap 'rm -rf "$new"' EXIT
old=$(readlink "$folder/current" || true)
# Shards never change, so those that are here already are linked and not sent. The catalog does.
rsync --archive --exclude '/catalog.sqlite*' ${old:+"--link-dest=../$old"} "$snapshot/" "$new/"
rsync --archive "$snapshot/catalog.sqlite" "$new/"
${STATECACHE:-statecache} check --deep --quiet --store "$new"

ln -sfn "${new##*/}" "$folder/next"
mv -T "$folder/next" "$folder/current"
trap - EXIT

# The one before stays, for the queries that have it open.
for store in "$folder"/.published.??????; do
    [ "$store" = "$new" ] || [ "$store" = "$folder/$old" ] || rm -rf "$store"
done
