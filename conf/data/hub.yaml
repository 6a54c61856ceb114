# Any parquet image-classification data set on the Hugging Face hub: data=hub data.repo=OWNER/NAME
_target_: classlab.data.sources.public
name: ${data.repo}
repo: ???
revision: null
subset: null  # the folder, where the repository holds several data sets
label: null  # the column, where there are several
