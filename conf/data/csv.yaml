# Your own images, listed in a table: data=csv data.path=labels.csv
defaults: [folder, _self_]

_target_: classlab.data.photos.sources.csv
name: csv
image_folder: null  # that the paths are relative to; null: the table's own
path_column: null  # null: found by its heading
label_column: null
split_column: null
encoding: null  # for a table that is not Unicode or Windows-1252, such as gbk
