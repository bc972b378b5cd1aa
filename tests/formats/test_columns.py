import re

import pytest

import tensor_engine as te
from tensor_engine.tables.choice import LAST, pick_columns


def pick(header, columns=None, value=LAST, **options):
    return pick_columns(header.split(","), columns, value, None, "the file", **options)


def advice_in(error):
    """The options that a message tells its reader to give."""
    return eval(f"dict({re.search(r'Give (.*?) (to count|if that)', str(error))[1]})")


EDGES = """FromNodeId,ToNodeId fromnodeid,tonodeid source,target Source,Target src,dst SRC,TGT from,to from_id,to_id
    user,item item,user userId,movieId userid,itemid row,col row_index,column_index i,j u,v node1,node2 id_1,id_2
    geneA,geneB protein1,protein2 head,tail citing,cited source_node,target_node playlist_id,episode_id dim_0,dim_1
    SrcNId,DstNId SOURCE_SUBREDDIT,TARGET_SUBREDDIT u,i"""


@pytest.mark.parametrize(
    "header, axes, values",
    [
        *((header, [0, 1], []) for header in EDGES.split()),
        ("i,j,k", [0, 1, 2], []),
        ("userId,movieId,rating,timestamp", [0, 1], [2]),
        ("user_id:token,item_id:token,rating,timestamp:float", [0, 1], [2]),
        ("SOURCE,TARGET,RATING,TIME", [0, 1], [2]),
        ("src,dst,weight,layer", [0, 1], [2]),
        ("rating,user,item", [1, 2], [0]),
        ("user,rating,item", [0, 2], [1]),
        ("Value,a,b", [1, 2], [0]),
        *((header, [1, 2], [0]) for header in ("n,user,item", "x,i,j", "data,row,col")),
        ("shop,user,item", [0, 1, 2], []),
        ("reviewerID,asin,overall,unixReviewTime", [0, 1], [2]),
        ("user_id:token,item_id:token,rating:float,timestamp:float", [0, 1], [2]),
        ("user,item,session,timestamp", [0, 1, 2], []),
        ("user,item,sum,count", [0, 1], [2]),
        ("a,b,min,mean,max", [0, 1], [2]),
        *((f"user,item,{time}", [0, 1], []) for time in ("timestamp", "UNIXTS", "date", "created_at", "eventTime")),
    ],
)
def test_a_header_that_contradicts_the_last_column_gets_advice_that_works(header, axes, values):
    with pytest.raises(te.FormatError, match="value_column=") as caught:
        pick(header)
    advice = advice_in(caught.value)
    assert pick(header, advice.get("columns"), advice["value_column"]) == (axes, values)
    last = header.count(",")
    assert pick(header, value=header.split(",")[-1]) == (list(range(last)), [last])


PLAIN = """user,item,rating source,target,weight i,j,x i,j,v i,v x,y x,y,z a,b,c V1,V2,V3 col1,col2,col3 id,target
    column0,column1 user,item,timestamp,rating user,page,time_spent from,to,travel_time user,item,hours day,count
    movie,rating,votes user,item,rating,count row,col,class_id lat,lon,heat_index user,item,paid cell,gene,umis
    user,item,item_count dim_0,dim_1,value age,weight,people"""


@pytest.mark.parametrize("header", PLAIN.split())
def test_other_headers_end_with_the_value(header):
    last = header.count(",")
    assert pick(header) == (list(range(last)), [last])


def test_picked_coordinates_do_not_make_a_time_the_value_of_ratings():
    with pytest.raises(te.FormatError, match="value_column='rating'"):
        pick("user,item,rating,timestamp", ["user", "item"])
    assert pick("user,item,timestamp", ["user", "item"]) == ([0, 1], [2])


def test_false_is_no_value_and_zero_is_the_first_column():
    assert pick("a,b,c", value=False) == ([0, 1, 2], [])
    assert pick("a,b,c", value=0) == ([1, 2], [0])


def test_names_are_matched_to_dimensions():
    dims = ("lat", "lon")
    assert pick("LON,Lat", value=None, dims=dims) == ([1, 0], [])
    assert pick("a,b", value=None, dims=dims) == pick("latitude,longitude", value=None, dims=dims) == ([0, 1], [])
    assert pick("lon,lat", ["lon", "lat"], None, dims=dims) == ([0, 1], [])
    for header in ("lon,y", "longitude,latitude", "lon_idx,lat_idx"):
        with pytest.raises(te.CoordinateError, match=f"{header.split(',')[0]}.*'lat', 'lon'.*columns="):
            pick(header, value=None, dims=dims)
